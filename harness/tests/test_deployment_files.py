"""Deployment files of each kind, as users write and save them."""

# ruff: noqa: E501  (each sample file stays on one line, next to its expected result)

import codecs
import random
import subprocess
from textwrap import dedent

import pytest

from kvconform import InputError
from kvconform.deployments.files.processes import DeclaredProcess, VisibleFiles
from kvconform.deployments.files.reading import (
    DeploymentFile,
    needed_values,
    read_deployment,
    variables_assumed_unset,
)
from kvconform.deployments.files.shell import find_commands
from kvconform.deployments.files.unknowns import ExternalVariables
from kvconform.flags.reserved import is_ignored
from kvconform.support import limits
from samples import TRICKY

DEPLOYMENTS = TRICKY / "deployments"
PLAIN = ["--block-size=32", "--model=org/m", "--tensor-parallel-size=2"]
POD = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: ferry}
spec:
  template:
    metadata: {labels: {app: ferry}}
    spec:
      containers:
        - image: vllm/vllm-openai:v0.36.0
"""


@pytest.fixture
def read(tmp_path):
    def of(name, text, beside=(), **reading):
        for file, content in {name: text, **dict(beside)}.items():
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_text(dedent(content))
        return read_deployment(DeploymentFile(tmp_path / name, **reading))

    return of


def words(found):
    return sorted(word for flag in found.flags if not is_ignored(flag.setting) for word in flag.words)


def container(*lines):
    return POD + "".join(f"          {line}\n" for line in lines)


@pytest.mark.parametrize(
    "script",
    [
        "vllm serve org/m -tp 2 --block-size 32",
        "nohup /opt/venv/bin/vllm serve --block_size=32 org/m >log 2>&1 -tp 2 --port $PORT &",
        "exec env A=1 python3 -u -m vllm.entrypoints.openai.api_server --model org/m -tp 2 --block-size 32",
        "conda run -n vllm vllm serve org/m -tp 2 --block-size 32 --api-key \"$(cat key)\" | tee log",
        '$PYTHON -m vllm.entrypoints.cli.main serve org/m -tp 2 --block-size 32 "$@"',
        'M="${MODEL:-org/m}"; : "${TP:=2}"\nvllm serve "$M" \\\n  -tp $TP `# two GPUs` \\\n  --block-size $((2 ** 5))',
        'A=(org/m -tp 2) # so far\nA+=(--block-size "32")\nvllm serve "${A[@]}" ${EXTRA:+--seed "$EXTRA"}',
        'CMD="vllm serve org/m"; CMD+=" -tp 2"; eval "$CMD --block-size 32"',
        'start() { local size=$1; vllm serve org/m -tp "$2" --block-size "$size"; }\ncd /srv && start 32 2',
        'if [ -z "$TP" ]; then TP=2; fi; B=8; [[ $TP -gt 1 && $B != 1* ]] && B=32\nvllm serve org/m -tp $TP --block-size $B',
        'S=big; case $S in small|tiny) TP=1;; b*) TP=2;; *) TP=3;; esac; vllm serve org/m -tp $TP --block-size 32',
        'TP=2; while [ $# -gt 0 ]; do TP=$2; shift; done\nif ! nvidia-smi; then TP=0; exit 1; fi\nvllm serve org/m -tp $TP --block-size 32',
        'echo vllm serve org/other; pkill -f "vllm serve"\nbash -c \'vllm serve $1 -tp 2 --block-size 32\' _ org/m',
        "T=2\ncat > c.yaml <<EOF\nblock-size: 32\ntensor-parallel-size: "
        "$T\nEOF\nvllm serve org/m --config c.yaml",
        "F=$(cat <<'EOF'\n-tp 2\n--block-size 32\nEOF\n)\nvllm serve org/m $F",
        'unused() { case $1 in *"a"*"b"*) echo 1;; esac; }\nvllm serve org/m -tp 2 --block-size 32',
        "sudo docker run -itd --rm --gpus all -p 80:8000 --ipc=host -e HF_TOKEN vllm/vllm-openai:v0.36.0 "
        "org/m -tp 2 --block-size 32",
    ],
    ids=range(17),
)  # fmt: skip
def test_a_script_as_people_write_it(read, script):
    assert words(read("start.sh", script)) == PLAIN


def test_words_expand_as_in_bash(tmp_path):
    pieces = [
        "a",
        "'b c'",
        '"d $X"',
        "${X}",
        '"$E"',
        "${E}",
        "${U:-u v}",
        '"${U:-u v}"',
        '"${A[@]}"',
        "${A[*]}",
    ]
    pieces += [
        "${X:+y}",
        r"e\ f",
        r'"\"q\""',
        '""',
        "--k=",
        "${A[1]}",
        '"x${X}y  $E z"',
        "$((3*4+1))",
        "${E-no}",
    ]
    chance, start = random.Random(0), "X='1  2'; E=; unset U; A=(p 'q r')\n"
    lines = [
        " ".join("".join(chance.choices(pieces, k=chance.randint(1, 2))) for _ in range(3))
        for _ in range(300)
    ]
    script = start + "".join(f"show {line} end\n" for line in lines)
    printed = subprocess.check_output(
        ["bash", "-c", 'show() { printf "%s|" "$@"; echo; }\n' + script], text=True
    )
    found = find_commands(script, DeclaredProcess("", (), {}, VisibleFiles(tmp_path)), ExternalVariables({}))
    expanded = ["".join(f"{word}|" for word in one.words[1:]) for one in found]
    assert dict(zip(lines, expanded, strict=True)) == dict(zip(lines, printed.splitlines(), strict=True))


def test_a_script_is_never_run_and_kvconforms_environment_is_never_read(read, tmp_path, monkeypatch):
    monkeypatch.setenv("TP", "8")
    script = (
        f"touch {tmp_path}/ran; X=$(touch {tmp_path}/ran)\nvllm serve org/m -tp ${{TP:-2}} --block-size 32"
    )
    assert (words(read("start.sh", script)), (tmp_path / "ran").exists()) == (PLAIN, False)


def test_only_exported_variables_reach_the_server(read):
    script = "VLLM_A=1; export VLLM_B=2; source more.sh; VLLM_D=4 vllm serve org/m; export VLLM_E=5"
    found = read("start.sh", script, {"more.sh": "set -a\nLMCACHE_C=3"})
    assert found.env == (("LMCACHE_C", "3"), ("VLLM_B", "2"), ("VLLM_D", "4"))


def test_equal_servers_are_replicas_and_their_router_and_lmcache_server_are_found(read):
    script = """
        lmcache server --l1-size 20 &
        for gpu in {0..2}; do CUDA_VISIBLE_DEVICES=$gpu VLLM_PORT=9$gpu vllm serve org/m --port 800$gpu & done
        vllm serve org/m --headless
        vllm-router --policy=cache_aware
    """
    found = read("start.sh", script)
    assert (found.replicas, found.routing, found.lmcache.gib) == (3, "cache_aware", 20)


@pytest.mark.parametrize(
    ("text", "beside"),
    [
        ("services: {llm: {image: vllm/vllm-openai, command: [org/m, -tp, 2, --block-size, 32]}}", {}),
        ("services: {llm: {build: ., command: --model org/m -tp 2 --block-size 32}}", {}),
        ("services: {a: {image: x, entrypoint: vllm serve, command: '${M} -tp ${T:-${U:-2}} --block-size 32'}}", {".env": "M='org/m'"}),
        ("services: {a: {image: x, environment: [T=2], command: [sh, -c, 'vllm serve org/m -tp $$T --block-size 32']}}", {}),
        ("services: {a: {image: x, env_file: e, entrypoint: /go.sh, volumes: ['./s/run.sh:/go.sh:ro']}}", {"e": "T=2", "s/run.sh": "vllm serve org/m -tp $T --block-size 32"}),
        ("services: {a: {image: vllm/vllm-openai, command: --config /c/p.yaml -tp 2, volumes: [{source: ./s, target: /c}]}}", {"s/p.yaml": "{model: org/m, block-size: 32, tensor-parallel-size: 8}"}),
        ("x-a: &a {image: vllm/vllm-openai}\nservices: {a: {<<: *a, extends: {file: b.yml, service: b}}}", {"b.yml": "services: {b: {command: org/m -tp 2 --block-size 32}}"}),
    ],
    ids=["list", "built", ".env", "shell", "script", "config", "extends"],
)  # fmt: skip
def test_a_compose_file_as_people_write_it(read, text, beside):
    assert words(read("compose.yml", text, beside)) == PLAIN


MAP = (
    "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: c}, data: {TP: '2', p.yaml: 'block-size: 32'}}\n"
)
ARGS = "args: [org/m, -tp, $(TP), --block-size=32]"


@pytest.mark.parametrize(
    "text",
    [
        container(ARGS, "env: [{name: TP, value: 2}]"),
        container(ARGS, "envFrom: [{configMapRef: {name: c}}]") + MAP,
        container(ARGS, "env: [{name: TP, valueFrom: {configMapKeyRef: {name: c, key: TP}}}]") + MAP,
        container("args: [org/m, -tp, 2, --config, /etc/v/p.yaml]", "volumeMounts: [{name: v, mountPath: /etc/v/}]")
        + "      volumes: [{name: v, configMap: {name: c}}]\n"
        + MAP,
        container("command: [python3, -m, vllm.entrypoints.openai.api_server]", "args: [--model org/m, -tp 2, --block-size 32]")
        + "        - {image: envoyproxy/envoy, args: [--config-path, /e.yaml]}\n---\n---\n",
        container("command: [/bin/sh, -ec]", "args: ['echo $(date); vllm serve org/m -tp ${TP} --block-size 32']", "env: [{name: TP, value: '2'}]"),
        '{"apiVersion": "v1", "kind": "List", "items": [{"kind": "Pod", "spec": {"containers": '
        '[{"image": "hub.example/vllm-openai:v0.36.0", "args": ["org/m", "-tp", "2", "--block-size=32"]}]}}]}',
    ],
    ids=["env", "envFrom", "key", "mounted config", "sidecar", "shell", "list"],
)  # fmt: skip
def test_manifests_as_people_write_them(read, text):
    assert words(read("k8s.yaml", text)) == PLAIN


def test_a_pods_sidecar_node_service_and_autoscaler_are_read(read):
    text = container("args: [org/m]") + dedent("""\
        #
                - {image: lmcache/standalone, command: [lmcache, server, --l1-size-gb=60]}
              nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
        ---
        {apiVersion: v1, kind: Service, spec: {selector: {app: ferry}, sessionAffinity: ClientIP}}
        ---
        {apiVersion: v2, kind: HorizontalPodAutoscaler, spec: {scaleTargetRef: {name: ferry}, minReplicas: 4}}
    """)
    found = read("k8s.yaml", text)
    assert (found.replicas, found.routing, found.hardware, found.lmcache.gib) == (4, "session", "h200", 60)


def test_the_helm_charts_defaults_apply(read):
    text = "servingEngineSpec: {modelSpec: [{name: a, modelURL: org/m, vllmConfig: {maxNumSeqs: 8}}]}"
    found = read("values.yaml", text)
    assert words(found) == ["--max-num-seqs=8", "--model=org/m", "--no-enable-prefix-caching"]
    assert "Prefix caching is off" in found.assumed[0]


def test_a_template_that_the_file_holds_is_used(read, tmp_path, monkeypatch):
    monkeypatch.setenv("KVCONFORM_CACHE", str(tmp_path / "cache"))
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    model = f"{{modelURL: org/m, chatTemplate: t.jinja, chatTemplateConfigMap: '{template}'}}"
    flag = read("values.yaml", f"servingEngineSpec: {{modelSpec: [{model}]}}").flags[-1]
    assert (tmp_path / flag.values[0]).read_text() == template


TWO = (
    "services: "
    "{a: {image: vllm/vllm-openai, command: org/a}, b: {image: vllm/vllm-openai, command: org/m -tp 2 --block-size 32}}"
)


@pytest.mark.parametrize(
    ("name", "text", "message", "fix"),
    [
        ("s.sh", "vllm serve org/m -tp $TP --block-size 32", r"tensor-parallel-size depends on \$TP.*--set TP=VALUE", {"given": {"TP": "2"}}),
        ("s.sh", "TP=$(nproc)\nvllm serve org/m -tp $TP --block-size 32", "--set TP=VALUE", {"given": {"TP": "2"}}),
        ("s.sh", "vllm serve $1 -tp 2 --block-size 32", "--set 1=VALUE", {"given": {"1": "org/m"}}),
        ("s.sh", "vllm serve org/m --port 1 $MORE", "--set MORE= if it is empty", {"given": {"MORE": "-tp 2 --block-size 32"}}),
        ("s.sh", "vllm serve org/m -tp 2 --block-size 32 --api-key k $MORE", r"\$MORE", {"given": {"MORE": ""}}),
        ("s.sh", 'TP=2; [ "$MODE" = big ] && TP=8\nvllm serve org/m -tp $TP --block-size 32', r"\$MODE", {"given": {"MODE": "small"}}),
        ("s.sh", "TP=2; nvidia-smi | grep -q H100 && TP=8\nvllm serve org/m -tp $TP --block-size 32", r"\$TP", {"given": {"TP": "2"}}),
        ("s.sh", "vllm serve org/m -tp 2 --block-size 32 --seed $(date)", "--vllm-arg=--seed=VALUE", {"overridden": ["--seed"]}),
        ("c.yaml", "services: {a: {image: vllm/vllm-openai, command: 'org/m -tp ${TP:?} --block-size 32'}}", "--set TP=", {"given": {"TP": "2"}}),
        ("k.yaml", container(ARGS, "env: [{name: TP, valueFrom: {secretKeyRef: {name: s}}}]"), "--set TP=", {"given": {"TP": "2"}}),
        ("k.yaml", container("args: [org/m, -tp, '${TP}', --block-size=32]"), "--set TP=", {"given": {"TP": "2"}}),
        ("c.yaml", TWO, "2 different vLLM servers. Choose one with --service: a, b", {"service": "b"}),
    ],
    ids=range(12),
)  # fmt: skip
def test_a_value_that_cannot_be_known_is_named_with_the_way_to_give_it(read, name, text, message, fix):
    with pytest.raises(InputError, match=message):
        read(name, text)
    assert words(read(name, text, **fix)) == PLAIN


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("k.yaml", POD + "          args:\n          {{- range .Values.args }}\n", "line 11: this file is a template"),
        ("k.yaml", container("args: [org/m, -tp, '{{ .Values.tp }}']"), "tensor-parallel-size is a template"),
        ("k.yaml", container("args: [org/m, --config, /etc/p.yaml]"), "p.yaml is not there"),
        ("k.yaml", container("command: [/start.sh]"), "the script start.sh is not there"),
        ("k.yaml", container("args: org/m"), "args: expected a list"),
        ("v.yaml", "image: {repository: vllm/vllm-openai}\nreplicaCount: 2", "For any other Helm chart"),
        ("c.yaml", "services: {cache: {image: redis}}", "starts no vLLM server"),
        ("s.sh", "vllm serve org/m \\ \n  -tp 2\n  --block-size 32", "line 3 of the script begins with a flag"),
        ("s.sh", "true\nvllm serve 'org/m", "line 2 of the script cannot be read"),
        ("s.sh", "vllm serve org/m" + " " * limits.SCRIPT_CHARACTERS, "over the limit"),
        ("s.sh", "f() { f; }; f", "nested too deeply"),
        ("s.sh", "A=aaaaaaaa\n" + "A=$A$A\n" * 40, "which is the limit"),
        ("s.sh", "for a in {0..999}; do for b in {0..999}; do x; done; done", "which is the limit"),
        ("c.yaml", "services: {a: {extends: a}}", "extends past the limit"),
        ("c.yaml", "a: 1\n" * limits.YAML_CHARACTERS, "over the limit"),
        ("c.yaml", "services: {a: {image: vllm/vllm-openai, command: m, scale: 65}}", "over the limit of 64"),
    ],
    ids=range(16),
)  # fmt: skip
def test_a_file_that_cannot_be_read_gets_its_cause(read, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(name, text)


def test_only_the_defaults_and_the_values_that_matter_are_reported_and_kept():
    reading = DeploymentFile(DEPLOYMENTS / "compose.yaml")
    assert variables_assumed_unset(reading) == ["LENGTH"]
    assert needed_values(
        DeploymentFile(reading.path, given={"LENGTH": "8k", "PORT": "1", "HF_TOKEN": "x"})
    ) == {"LENGTH": "8k"}


SAVED = {
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "CR": lambda text: text.replace(b"\n", b"\r"),
    "byte order mark": lambda text: codecs.BOM_UTF8 + text,
    "no last line end": bytes.rstrip,
    "comments": lambda text: "# vllm serve org/other, für später\n\n".encode() + text + b"\n# the end\n",
    "quotes": lambda text: text.replace(b"Qwen/Qwen3-30B-A3B", b"'Qwen/Qwen3-30B-A3B'").replace(
        b" fp8", b' "fp8"'
    ),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize(
    "name", ["compose.yaml", "kubernetes.yaml", "helm-values.yaml", "start.sh", "long-context.yaml"]
)
@pytest.mark.parametrize("keeps_its_suffix", [True, False])
def test_a_file_as_people_save_it(tmp_path, name, how, keeps_its_suffix):
    (saved := tmp_path / (name if keeps_its_suffix else "prod")).write_bytes(
        SAVED[how]((DEPLOYMENTS / name).read_bytes())
    )
    assert read_deployment(DeploymentFile(saved)) == read_deployment(DeploymentFile(DEPLOYMENTS / name))
