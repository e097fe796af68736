"""`minite generate`."""

import sys
from typing import Annotated

from typer import Option

from minite.cli import sampling as options
from minite.cli.common import ChatTemplate, Device, Json, MaxNewTokens, PromptKey, Seed
from minite.support.errors import InputError
from minite.support.terminal import printable, warn


def generate(
    model: options.ModelName,
    prompt: Annotated[
        str | None, Option(help="The text to answer. - reads standard input.")
    ] = None,
    data: Annotated[str | None, Option(help="A file of prompts, in place of --prompt.")] = None,
    out: options.Out = None,
    recipe: options.RecipeName = None,
    limit: options.Limit = None,
    samples: options.Samples = 1,
    max_new_tokens: MaxNewTokens = 1024,
    temperature: options.Temperature = None,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    seed: Seed = 0,
    stop_token: options.StopTokens = None,
    prompt_key: PromptKey = None,
    prompt_template: options.PromptTemplate = None,
    system_prompt: options.SystemPrompt = None,
    split: options.Split = "test",
    chat_template: ChatTemplate = None,
    chat_template_args: options.ChatTemplateArgs = "{}",
    device: Device = "auto",
    as_json: Json = False,
    subset: options.Subset = None,
    decimal_comma: options.DecimalComma = None,
) -> None:
    """Print a model's answer to a prompt, or a JSON line for each answer to a file of prompts."""
    if (prompt is None) == (data is None):
        raise InputError("give either --prompt TEXT or --data FILE")
    text = sys.stdin.read() if prompt == "-" else prompt
    if text is not None and not text.strip():
        raise InputError("--prompt is empty")

    from minite.data.examples import DataOptions, load_examples
    from minite.data.prompts import Prompts, load_tokenizer
    from minite.evaluation import answering, prompting, scores
    from minite.model.files import read_config
    from minite.rewards.scores import answer_record
    from minite.runs.sources import Source

    file = answering.answers_file(out, filter(None, [data])) if out else None
    source = Source.find(model)
    reading = DataOptions(
        data or "--prompt",
        subset=subset,
        split=split,
        decimal_comma=options.truth(decimal_comma),
        prompt_key=prompt_key,
        prompt_template=prompt_template,
        system_prompt=system_prompt,
        chat_template=chat_template,
        chat_template_args=options.json_object(chat_template_args),
    )
    if text is None:
        reading = prompting.with_run_settings(reading, source.data)
        examples = load_examples(reading, need_labels=False, limit=limit)
    else:
        example, reading = prompting.typed_prompt(text, reading, source.data)
        examples = [example]
    positions = read_config(source.folder).max_positions
    prompts = Prompts(examples, load_tokenizer(source.folder), reading, positions, 1)
    encoded = [prompts.encode(example) for example in prompts.examples]
    stops = source.stop_tokens if stop_token is None else list(filter(None, stop_token))
    sampling = answering.Sampling(samples, max_new_tokens, temperature, top_p, top_k, seed, stops)
    loaded = scores.load_calibrated(source.folder, recipe or source.recipe, device, encoded)
    print(loaded.describe(), file=sys.stderr)

    answers = answering.sample_answers(loaded, prompts, encoded, sampling)
    if file:
        answering.save_answers(file, map(answer_record, answers))
    if text is not None and not as_json:
        print("\n\n---\n\n".join(printable(answer.text) for answer in answers))
    elif not file:
        print("\n".join(answering.as_line(answer_record(answer)) for answer in answers))
    if cut := sum(answer.truncated for answer in answers):
        warn(
            f"{cut} of {len(answers)} answers were cut off at --max-new-tokens or the model's limit"
        )
