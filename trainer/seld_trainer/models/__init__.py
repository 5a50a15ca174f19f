"""Networks. Each is built as `Class(shapes, **options)`, and maps a dict of inputs to a prediction.

Every input starts with the batch axis:

    "audio"      (batch, channel, frame, bin): the audio features that share a rate and a number of bins, stacked
    its name     any other audio feature: (batch, row, ...), or for "waveform" (batch, channel, sample)
    "yolox"      (batch, video frame, 2, 6, 37), which comes with "boxes", (batch, video frame, 6, 5)
    "resnet18"   (batch, video frame, 1000)

The recipe's output says what form the prediction has. By default it is multi-ACCDOA,
(batch, step, tracks, axes, classes), with steps that span the clip evenly.

A network may declare these attributes:

    takes_labels      If true, training steps without mixup also pass "labels", (batch, label frame, track, 4, class),
                      and the network returns (prediction, auxiliary loss).
    classifier_head   For each submodule or parameter whose size depends on the classes or on distance, the axes that
                      its first dimension flattens, as in {"head": ("track", "axis", "class")}. Distance is the last
                      index of "axis". A warm start uses this to copy the rows of each class.
    classes_compete   If true, one class's rows affect the others, as in a softmax, so freezing cannot keep a class.
    optional_modules  The submodules that may be absent from the checkpoint of a warm start.
    raw_inputs        The only lists of audio features that the class accepts. They must not be standardized.
"""
