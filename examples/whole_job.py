"""The whole job from Python. Editors such as VS Code and Jupytext run each `# %%` block as a notebook cell."""

# %% Make a small corpus. With data of your own, skip this and give its directory as the source below.
import soundfile

import seldkit

seldkit.demo("data/demo")

# %% Look for faults before they cost a training run.
print(seldkit.check("data/demo").faults)

# %% Cache what the model needs. Running this cell again computes nothing.
cache = seldkit.cache_features("data/demo", "features_cache/demo", model="swift")
print(cache)

# %% Train two systems, with two seeds each. A run that was stopped resumes, and a finished one is reused.
systems = {"narrow": {"options.width": 8}, "wide": {"options.width": 16}}
runs = {
    name: [
        seldkit.train("swift", cache, out=f"runs/{name}-{seed}", steps=150, seed=seed, settings=settings)
        for seed in (0, 1)
    ]
    for name, settings in systems.items()
}
run = runs["wide"][0]

# %% Score one run. As the last line of a cell, the result displays as tables; it is also a dict.
scores = seldkit.score(run)
print(scores)
print(scores["official"]["macro"]["F"])

# %% Do the two systems really differ? The interval covers both the recordings and the seeds.
print(seldkit.compare(runs["narrow"], runs["wide"]))

# %% See where the errors are.
seldkit.report([runs["narrow"][0], run], "report.html")
opened = seldkit.open_cache(cache)
recording = opened.split("test")[0]
figure = seldkit.plot(recording, run)

# %% Use the model on samples from anywhere. They are shaped (sample, channel).
samples, sample_rate = soundfile.read(opened.source(recording, "audio"))
prediction = seldkit.Predictor(run)(samples, sample_rate=sample_rate)
print(prediction)

# %% Features alone need no cache. Each is shaped (frame, channel, bin).
features = seldkit.extract(samples, ["mel", "iv"], sample_rate=sample_rate)
print({name: rows.shape for name, rows in features.items()})
