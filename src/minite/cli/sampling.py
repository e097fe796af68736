"""Options that `minite eval` and `minite generate` share."""

import json
from typing import Annotated, Any, Literal

from typer import Option

from minite.support.errors import InputError

ModelName = Annotated[
    str, Option(help="A Hugging Face name, a model's folder, a run or one of its checkpoints.")
]
RecipeName = Annotated[
    str | None, Option(help="Default: the run's or the checkpoint's, or else nvfp4.")
]
Limit = Annotated[int | None, Option(min=1, help="The first so many of each set.")]
Out = Annotated[str | None, Option(help="A file to save the answers in, as JSON lines.")]
Samples = Annotated[int, Option(min=1, max=1 << 16, help="Answers for each prompt.")]
TopP = Annotated[float, Option(help="Draw from the likeliest tokens that add up to this.")]
TopK = Annotated[int, Option(help="Draw from so many likeliest tokens. 0 is off.")]
Temperature = Annotated[float | None, Option(min=0, help="Default: 0 for one sample, else 1.")]
StopTokens = Annotated[
    list[str] | None, Option(help="Ends an answer; repeat it for several. Default: the run's.")
]
PromptTemplate = Annotated[
    str | None, Option(help="Such as '{Body} {Question}'. Default: the run's.")
]
SystemPrompt = Annotated[str | None, Option(help="Default: the run's. '' leaves that out.")]
Subset = Annotated[str | None, Option(help="Of a data set on the hub.")]
Split = Annotated[str, Option(help="Of a data set on the hub.")]
DecimalComma = Annotated[
    Literal["true", "false"] | None, Option(help="Whether 7,5 in a table's label is 7.5.")
]
ChatTemplateArgs = Annotated[str, Option(help='JSON: {"enable_thinking": false}.')]


def truth(word: str | None) -> bool | None:
    return None if word is None else word == "true"


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise InputError(f"--chat-template-args must be a JSON object, got {text}")
    return value
