"""The command group, and its error handling."""

import atexit
import gc
import logging
import os
import sys
from typing import Any

import click

from seld_cli import corpus_commands, feature_commands, result_commands, stream_command, training_commands
from seld_cli.advice import translate_advice, translate_log_record
from seld_cli.thread_spinning import limit_thread_spinning

log = logging.getLogger("seldkit")


class _TranslatingGroup(click.Group):
    """Translates the advice in the log records and the SeldError of its commands."""

    def invoke(self, context: click.Context) -> Any:
        from seld_data.errors import SeldError

        log.addFilter(translate_log_record)
        try:
            return super().invoke(context)
        except SeldError as error:
            error.args = (translate_advice(str(error)),)
            raise
        finally:
            log.removeFilter(translate_log_record)


@click.group(
    cls=_TranslatingGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True},
)
@click.version_option(package_name="seldkit")
@click.pass_context
def seld(context: click.Context) -> None:
    """Sound event localization and detection.

    The usual path is `seld features DATA`, `seld train --model mixer`, `seld score`.
    Without data of your own, start with `seld demo data/demo`.
    """
    from seld_data.machine import get_rank_and_world_size, mark_process_as_cli

    if get_rank_and_world_size()[0]:  # under torchrun, only rank 0 logs
        log.setLevel(logging.ERROR)
    context.with_resource(mark_process_as_cli())


for module in (corpus_commands, feature_commands, training_commands, result_commands, stream_command):
    for command in module.COMMANDS:
        seld.add_command(command)


def _close_stderr() -> None:
    """Close standard error. Triton, which torch imports, would list the objects that `gc.freeze` keeps as leaks."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    atexit.register(_close_stderr)  # runs after errors are printed, and after handlers that are registered later
    limit_thread_spinning()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    gc.set_threshold(100_000)  # importing torch makes so many objects that collecting them is a tenth of start-up
    try:
        seld(prog_name="seld")
    except Exception as error:
        from seld_data.errors import SeldError

        if isinstance(error, MemoryError):
            sys.exit("Error: there is not enough memory. Allow this job more, or lower --workers or the batch size.")
        if not isinstance(error, SeldError | OSError):
            raise
        sys.exit(f"Error: {error}")
    finally:
        gc.freeze()  # and collecting them at exit takes 0.8 s
