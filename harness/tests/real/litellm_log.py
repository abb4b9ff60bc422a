"""The callback that docs/guides/your-logs.md gives for LiteLLM."""

import json
from pathlib import Path

from litellm.integrations.custom_logger import CustomLogger


class Log(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        request = kwargs["litellm_params"]["proxy_server_request"]["body"]
        row = kwargs["standard_logging_object"] | {"request": request}
        with Path("litellm.jsonl").open("a") as file:
            print(json.dumps(row, default=str), file=file)


log = Log()
