"""Options that several commands share."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from seld_cli.binding import ApiOption, LazyChoice
from seldkit.arguments import AVERAGES, DEFAULT_CACHE, METRICS_YEARS

PATH = click.Path(path_type=Path)
FORMAT = LazyChoice("seld_data.units:FORMATS")


def _parse_settings(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    """The values stay text until `coerce_settings` converts them."""
    settings = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if not separator:
            raise click.UsageError(f"--set takes key=value, not {pair!r}.")
        settings[key.strip()] = value.strip()
    return settings


def make_settings_option(examples: str) -> Any:
    return click.option(
        "--set", "settings", multiple=True, metavar="KEY=VALUE", callback=_parse_settings, help=examples
    )


api_option = partial(click.option, cls=ApiOption)
sources = click.argument("sources", nargs=-1, required=True, type=PATH)
cache = click.option("--cache", type=PATH, default=DEFAULT_CACHE, help="The feature cache.")
moved_cache = click.option("--cache", type=PATH, help="A cache other than the run's training cache.")
format = api_option("--format", type=FORMAT, help="Ambisonics, an array, or stereo.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
classes = click.option("--classes", help="A count, names separated by commas, or a file with a name on each line.")
workers = click.option(
    "--workers", type=click.IntRange(1, 1024), help="Worker processes.  [default: the allotted cores]"
)
device = click.option(
    "--device", default="auto", metavar="NAME", help="cpu, cuda, cuda:N, mps, or auto for a CUDA GPU if there is one."
)
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Use this running dask.distributed cluster.")
seed = api_option("--seed", type=click.IntRange(0, 2**32 - 1), help="Seed of all random choices.")
metrics = click.option(
    "--metrics",
    type=click.Choice(METRICS_YEARS),
    help="2023 is also 2022's; 2024 adds distance.  [default: 2023, or 2025 for stereo with distances]",
)
average = api_option("--average", type=click.Choice(AVERAGES, case_sensitive=False), help="How classes are pooled.")
pred_columns = click.option(
    "--pred-columns", default="", metavar="NAMES", help="Prediction columns, such as frame,class,azimuth,elevation."
)
ref_columns = click.option("--ref-columns", default="", metavar="NAMES", help="Label columns, in order.")
detector_weights = click.option(
    "--detector-weights", type=PATH, help="A YOLOX in mmdet's format, .pth or .safetensors.  [default: download Tiny]"
)
tagger_weights = click.option(
    "--tagger-weights", type=PATH, help="EfficientAT's mn10_as_mAP_471.pt.  [default: download it once]"
)
resnet_weights = click.option("--resnet-weights", type=PATH, help="ResNet-18 weights.  [default: from Hugging Face]")
force = click.option(
    "--force", is_flag=True, help="Replace files that seldkit did not write, or that have been edited."
)
trust_code = click.option("--trust-code", is_flag=True, help="Allow importing the run's custom code.")
pred_frame_ms = click.option(
    "--pred-frame-ms", type=click.FloatRange(1, 10_000), help="The prediction frame length, if not 100."
)
ref_frame_ms = click.option(
    "--ref-frame-ms", type=click.FloatRange(1, 10_000), help="The label frame length, if not 100."
)
metadata_settings = make_settings_option(
    "Source metadata: audio.order=fuma, audio.array=FILE, labels.distance_unit=m, labels.frame_ms=20."
)


def combine_options(*decorators: Any) -> Any:

    def apply_decorators(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


table_options = combine_options(classes, ref_columns, pred_columns, ref_frame_ms, pred_frame_ms)
