"""Detect events without seldkit or torch: python onnx_predict.py model.onnx audio.wav

Prints frame,class,x,y,z for each source, like a DCASE file. The audio must be at 24 kHz, and FOA in ACN/SN3D.
"""

import json
import sys

import numpy as np
import onnxruntime
import soundfile

onnxruntime.set_default_logger_severity(3)  # it would warn about the optional input
session = onnxruntime.InferenceSession(sys.argv[1])
settings = json.loads(session.get_modelmeta().custom_metadata_map["seldkit"])
samples, sample_rate = soundfile.read(sys.argv[2], dtype="float32")
assert sample_rate == settings["sample_rate"], f"Resample the audio to {settings['sample_rate']} Hz."

# Each window gives the activations of one hop, in frames of 100 ms. NaN marks samples outside the recording.
frame_count, window_size = len(samples) * 10 // sample_rate, session.get_inputs()[0].shape[1]
padded = np.pad(samples, ((settings["lead_samples"], window_size), (0, 0)), constant_values=np.nan)
starts = range(0, frame_count * sample_rate // 10, settings["hop_samples"])
inputs = [{"samples": padded[None, start : start + window_size]} for start in starts]
# The floor of the mel spectrogram depends on the peak of the whole recording, which a first pass finds.
peak = np.concatenate([session.run(["peak"], window)[0] for window in inputs]).max(0)
hops = [session.run(["activations"], window | {"recording_peak": peak})[0][0] for window in inputs]
activations, thresholds = np.concatenate(hops)[:frame_count], np.array(settings["thresholds"])

if settings["output"] == "look-wise":  # the model of `seld detect`: (frame, look, x y z confidence class)
    for frame, look in np.argwhere(activations[..., 3] > thresholds[activations[..., 4].astype(int)]):
        print(frame, int(activations[frame, look, 4]), *activations[frame, look, :3], sep=",")
    sys.exit()

vectors = activations[:, :, :3].transpose(0, 3, 1, 2)  # (frame, class, track, xyz); the length is the activity
if sigma := min(10 * settings["smoothing_seconds"], frame_count):
    # Divide each direction's activity among the classes as it is divided around that time.
    strongest = np.take_along_axis(vectors, np.linalg.norm(vectors, axis=3).argmax(2)[..., None, None], 2)[:, :, 0]
    radius = int(3 * sigma + 0.5)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    extended = np.pad(strongest, ((radius, radius), (0, 0), (0, 0)), "symmetric")
    pair = np.stack([strongest, np.lib.stride_tricks.sliding_window_view(extended, len(kernel), 0) @ kernel])
    norms = np.linalg.norm(pair, axis=3, keepdims=True) + 1e-9
    current, context = np.exp(10 * ((pair / norms)[0] @ (pair / norms).mT - 1)) * norms.mT
    target = current.sum(2).clip(max=1) * context.diagonal(0, 1, 2) / context.sum(2)
    vectors = vectors * (0.3 + 0.7 * target / current.diagonal(0, 1, 2))[..., None, None]

is_active = np.linalg.norm(vectors, axis=3) > thresholds[:, None]
for frame, class_index in np.argwhere(is_active.any(2)):
    tracks = vectors[frame, class_index, is_active[frame, class_index]]
    directions = tracks / np.linalg.norm(tracks, axis=1, keepdims=True)
    is_close = directions @ directions.T > np.cos(np.radians(15))
    for members in np.unique(is_close @ is_close, axis=0):  # tracks within 15 degrees are one source
        mean = tracks[members].mean(0)
        print(frame, class_index, *mean / np.linalg.norm(mean), sep=",")
