"""The metrics, one loop at a time, straight from their definitions in docs/reference/metrics.md."""

from collections import defaultdict

import numpy as np
from scipy.optimize import linear_sum_assignment

from seld_data.geometry import compute_angle


def _match_sources(refs, preds):
    if not refs or not preds:
        return []
    angles = np.array([[compute_angle(r[0], p[0]) for p in preds] for r in refs])
    pairs = zip(*linear_sum_assignment(angles), strict=True)
    return [(i, angles[i, j], abs(refs[i][1] - preds[j][1]) / refs[i][1]) for i, j in pairs]


def _group_by_cell(events):
    cells = defaultdict(list)
    for frame, label, vector, distance in zip(events.frame, events.label, events.vectors, events.distance, strict=True):
        cells[frame, label].append((vector, distance))
    return cells


def plain_macro(pairs, classes, year, whole):
    span = 10 if year == "2023" else 1
    tp, far, fp, fn, angle, relative = np.zeros((6, classes))
    errors = references = 0
    for reference, prediction in pairs:
        ref, pred = _group_by_cell(reference), _group_by_cell(prediction)
        for start in range(0, max(reference.end, prediction.end) if whole else reference.end - 1, span):
            before = (far + fp).sum(), fn.sum()
            for label in range(classes):
                cells = [(frame, label) for frame in range(start, start + span)]
                n_ref, n_pred = (max(len(side[cell]) for cell in cells) for side in (ref, pred))
                references += n_ref
                tracks = defaultdict(list)
                for cell in cells:
                    for track, *misses in _match_sources(ref[cell], pred[cell]):
                        tracks[track].append(misses)
                if n_ref and n_pred and not tracks:
                    fn[label] += n_pred
                    continue
                fp[label] += max(0, n_pred - n_ref)
                fn[label] += max(0, n_ref - n_pred)
                for degrees, share in (np.mean(misses, 0) for misses in tracks.values()):
                    (far if degrees > 20 or (year == "2024" and share > 1) else tp)[label] += 1
                    angle[label] += degrees
                    relative[label] += share
            false, missed = (far + fp).sum() - before[0], fn.sum() - before[1]
            errors += min(false, missed) + max(0, missed - false) + max(0, false - missed)
    matched = tp + far
    scores = {
        "ER": errors / max(1, references),
        "F": np.mean(tp / (matched + (fp + fn) / 2 + 1e-15)),
        "LR": np.mean(matched / (matched + fn + 1e-15)),
    }
    if year == "2023":
        return scores | {"LE": np.mean(np.where(matched, angle / matched.clip(1), 180))}
    means = {"DOAE": angle, "RDE": relative}
    return scores | {
        k: np.mean(v[matched > 0] / matched[matched > 0]) if matched.any() else None for k, v in means.items()
    }
