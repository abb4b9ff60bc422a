"""The modelled times and sizes of the pools of replicas on which a load runs."""

from kvconform.deployments.deployment import Deployment
from kvconform.deployments.step_times import default_step_times, with_stated_times
from kvconform.load import Load
from kvconform.weightless.protocol import PoolModel


def pool_model(pool: Deployment, prefill_pool: Deployment, load: Load, capacity: int) -> PoolModel:
    """Return the model of a pool whose engines each cache `capacity` tokens."""
    return PoolModel(
        speed=with_stated_times(default_step_times(pool), load.speed),
        capacity=capacity,
        lockstep_cores=pool.expert_ranks,
        stages=pool.stages,
        gpu_share=pool.engine_gpus / prefill_pool.engine_gpus,
    )


def total_gpus(deployment: Deployment, load: Load) -> int:
    decode = deployment.decode or deployment
    return (
        decode.engine_gpus * decode.dp * load.replicas
        + deployment.engine_gpus * deployment.dp * load.prefill_replicas
    )
