"""Time every path beside its baseline, and print the speed table of docs/benchmarks.md, which gives the method.

On a machine with a GPU, the groups `python`, `steps`, `epoch` and `video` run on it.
"""

import argparse
import shutil
import sys
import tempfile
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import inputs
import sharing
from seld_trainer.runs.record import open_run
from timing import HEADER, HERE, ONE_CORE, format_row, measure_command, measure_inner, measure_seld, measure_training

GROUPS = ["features", "sizes", "python", "steps", "epoch", "sharing", "prediction", "commands", "video"]
FORMATS = {"mel,iv": "foa", "mel,gcc": "mic", "magnitude,ipd": "foa", "vqt": "foa", "mel": "stereo"}


def get_median_cost(costs):
    return sorted(costs, key=lambda cost: cost.seconds)[len(costs) // 2]


class Bench:
    def __init__(self, corpus, scratch, footage, tagger_weights):
        self.corpus, self.scratch, self.footage, self.tagger_weights = corpus, scratch, footage, tagger_weights

    def reset_directory(self, name="cache"):
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        (self.scratch / name).mkdir()
        return self.scratch / name

    def measure_extraction(self, corpus, names, *more, repeats=3):
        """The median run, each into an empty cache."""
        options = [inputs.warm_page_cache(corpus), "--features", names, "--format", FORMATS[names], *more]
        return get_median_cost(
            [measure_seld("features", *options, "--cache", self.reset_directory()) for _ in range(repeats)]
        )

    def compare_extraction(self, corpus, names, description):
        ours = self.measure_extraction(corpus, names)
        arguments = next(corpus.glob(f"{FORMATS[names]}*")), self.reset_directory("plain"), names
        plain = measure_command(sys.executable, HERE / "baselines.py", *arguments, environment=ONE_CORE)
        self.reset_directory("plain")
        return format_row(f"`seld features` {names}, {description}", ours, plain.seconds)

    @cached_property
    def cache(self):
        measure_seld("features", self.corpus, "--cache", self.reset_directory("kept"), "--features", "mel,iv,vqt")
        return self.scratch / "kept"

    @cached_property
    def swift_run(self):
        measure_training(self.cache, "swift", self.reset_directory("swift"), "steps=200", "batch=8", "validations=1")
        return self.scratch / "swift"

    def measure_features(self):
        for names in ("mel,iv", "mel,gcc"):
            yield self.compare_extraction(self.corpus, names, "2 h")
        part = inputs.link_recordings(self.corpus, self.reset_directory("part"), limit=30)
        for names in ("magnitude,ipd", "vqt"):
            yield self.compare_extraction(part, names, "30 recordings")
        cost = self.measure_extraction(self.corpus, "mel,iv", "--store", "hdf5", repeats=1)
        yield format_row("`seld features` mel,iv, 2 h, to HDF5", cost)

    def measure_sizes(self):
        small = inputs.link_recordings(self.corpus, self.reset_directory("small"), limit=2)
        yield self.compare_extraction(small, "mel,iv", "two recordings")
        large = inputs.link_recordings(self.corpus, self.reset_directory("large"), copies=10)
        yield format_row("`seld features` mel,iv, 20 h", self.measure_extraction(large, "mel,iv", repeats=1))
        clips = self.reset_directory("clips")
        cost = measure_seld("stereo", self.corpus, "-o", clips, "--clips", 3_000)
        yield format_row("`seld stereo`, 3,000 clips", cost)
        yield self.compare_extraction(clips, "mel", "those clips")
        cost = measure_seld(
            "features", clips, "--cache", self.scratch / "cache", "--features", "mel", "--format", "stereo"
        )
        yield format_row("The same with nothing left to do", cost)
        shutil.rmtree(clips)

    def measure_python(self):
        plain = measure_inner("plain_extractor").seconds
        yield format_row("`extract` mel,iv, 2 min, one core", measure_inner("extractor"), plain)

    def measure_steps(self, cache=None, models=("seldnet", "mixer", "swift", "conformer", "einv2")):
        for model in models:
            ours, plain = (
                measure_inner(name, cache or self.cache, model, environment={}) for name in ("step", "plain_step")
            )
            yield format_row(f"`{model}` step", ours, plain.seconds)

    def measure_epoch(self):
        run, arrays = self.reset_directory("run"), self.reset_directory("arrays")
        measure_training(self.cache, "seldnet", run, "batch=8", "epochs=2", "validations=1", "validation=test")
        measure_inner("save_arrays", run, arrays)
        plain = measure_inner("plain_loader", run, arrays).seconds
        yield format_row("Loading 1,000 clips, one core", measure_inner("loader", self.cache), plain)
        yield format_row("All augmentation of a batch, one core", measure_inner("augmentation", self.cache))
        plain = measure_inner("plain_validation", run, arrays).seconds
        yield format_row("`seldnet` validation of 30 min, one core", measure_inner("validation", run), plain)
        timed = self.reset_directory("timed")
        cost = measure_training(self.cache, "seldnet", timed, "epochs=3", "validations=3", "validation=test")
        log = open_run(timed).progress["log"]
        cost.seconds = (log[-1]["seconds"] - log[0]["seconds"]) / (len(log) - 1)
        plain = measure_inner("plain_epoch", timed, arrays, environment={}).seconds
        yield format_row("`seldnet` epoch of 90 min at batch 128, with validation", cost, plain)

    def measure_sharing(self):
        yield sharing.measure_on_busy_cores(self.cache, self.reset_directory)
        yield sharing.measure_two_processes(self.cache, self.reset_directory)

    def measure_prediction(self):
        run = self.swift_run

        def measure_predict(audio):
            return measure_seld("predict", "--run", run, audio, "-o", self.reset_directory("predictions"))

        clip = inputs.write_short_clip(self.corpus, self.scratch / "clip.wav")
        torch_import = sys.executable, "-c", "import os, torch; os._exit(0)"
        pairs = [(measure_predict(clip), measure_command(*torch_import)) for _ in range(5)]
        ours, floor = map(get_median_cost, zip(*pairs, strict=True))
        yield format_row("`seld predict` swift, 15 s, against `import torch`", ours, floor.seconds)
        audio = inputs.warm_page_cache(next(self.corpus.glob("foa*")))
        yield format_row("`seld predict` swift, 2 h", measure_predict(audio))
        long = inputs.write_long_file(self.corpus, self.scratch / "long")
        yield format_row("The same as one file", measure_predict(long))
        shutil.rmtree(long)
        ours, core = (measure_inner("predictor", run, part, environment={}) for part in ("whole", "core"))
        yield format_row("`Predictor` swift, 2 s, against its features and network", ours, core.seconds)
        yield format_row("`seld score --run` swift, 30 min", measure_seld("score", "--run", run))
        cost = measure_seld("score", "--ref", self.corpus, "--pred", run / "predictions")
        yield format_row("`seld score --ref`, 30 min", cost)
        yield format_row("`seld report` of that run", measure_seld("report", run, "-o", run / "report.html"))
        if self.tagger_weights:
            options = ["--classes", "starss", "--tagger-weights", self.tagger_weights]
            cost = measure_seld("detect", audio, "-o", self.reset_directory("predictions"), *options)
            yield format_row("`seld detect`, 2 h", cost)

    def measure_commands(self):
        yield format_row("`seld --help`", measure_seld("--help"))
        yield format_row("`seld cache info`", measure_seld("cache", "info", self.cache))
        yield format_row("`seld cache verify`, mel,iv,vqt of 2 h", measure_seld("cache", "verify", self.cache))
        yield format_row("`seld check`, 2 h of FOA and of MIC", measure_seld("check", self.corpus))
        yield format_row("`seld demo`, which synthesizes 15 min", measure_seld("demo", self.reset_directory("demo")))
        cost = measure_seld("locate", self.corpus, "-o", self.reset_directory("located"))
        yield format_row("`seld locate`, 2 h", cost)

    def measure_video(self):
        if not find_spec("mmdet"):
            print("The video rows need the mmdet extra.", file=sys.stderr)
            return
        videos, weights = self.reset_directory("videos"), self.reset_directory("weights")
        script = [sys.executable, HERE / "plain_video.py"]
        measure_command(*script, "--prepare", *filter(None, [self.footage]), videos, weights)
        options = ["--detector-weights", weights / "yolox.pth", "--resnet-weights", weights / "resnet.pth"]
        ours = measure_seld(
            "features", videos, "--cache", self.reset_directory(), "--features", "yolox,resnet18", *options
        )
        plain = measure_command(*script, videos, weights).seconds
        yield format_row("`seld features` yolox,resnet18, two videos", ours, plain)
        video_corpus = inputs.link_recordings(self.corpus, self.reset_directory("video_corpus"), limit=2)
        for audio, video in zip(sorted(video_corpus.glob("foa/*")), videos.glob("*.mp4"), strict=True):
            (video_corpus / f"{audio.stem}.mp4").symlink_to(video)
        options += ["--model", "av-dsc-frame", "--video-fps", 0.25]
        measure_seld("features", video_corpus, "--cache", self.reset_directory(), *options)
        yield from self.measure_steps(self.scratch / "cache", ("av-baseline", "av-dsc-frame"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, help="two hours in STARSS's layout, FOA and MIC (default: synthesized)")
    parser.add_argument("--footage", type=Path, help="a 360-degree MP4 video (default: 8 s of a moving pattern)")
    parser.add_argument("--tagger-weights", type=Path, help="mn10_as_mAP_471.pt, which adds the row of `seld detect`")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = arguments.corpus.resolve() if arguments.corpus else inputs.generate_corpus(Path(scratch, "corpus"))
        bench = Bench(corpus, Path(scratch), arguments.footage, arguments.tagger_weights)
        print(HEADER)
        for line in (line for group in arguments.only for line in getattr(bench, f"measure_{group}")()):
            print(line, flush=True)


if __name__ == "__main__":
    main()
