"""Video features frame by frame with OpenCV, mmdet and torchvision: plain_video.py VIDEO_DIR WEIGHTS_DIR

With `--prepare [FOOTAGE]` first, writes the inputs: random YOLOX-Tiny and ResNet-18 weights, and two videos. Those are
the footage, or else a moving pattern of 1920x960 pixels.
"""

import sys
from pathlib import Path

import cv2
import mmdet
import numpy as np
import soundfile
import torch
import torchvision

from seld_pipeline.visual.mmdet_detector import MmdetDetector, build_model
from seld_pipeline.visual.video import read_duration, write_video

CONFIG = str(Path(mmdet.__file__).parent / ".mim/configs/yolox/yolox_tiny_8xb8-300e_coco.py")
SECONDS = 8


def write_inputs(directory, weights, footage=None):
    rng = np.random.default_rng(0)
    scene = cv2.resize(rng.integers(256, size=(30, 60, 3), dtype=np.uint8), (1920, 960))
    for name in "ab":
        video = directory / f"{name}.mp4"
        if footage:
            video.symlink_to(Path(footage).resolve())
        else:
            write_video(video, (np.roll(scene, 8 * i, 1) for i in range(30 * SECONDS)), 30)
        samples = round(24_000 * read_duration(str(video)))
        soundfile.write(video.with_suffix(".wav"), rng.standard_normal((samples, 4)) / 20, 24_000)
    detector = build_model(CONFIG)[0]
    detector.bbox_head.init_weights()  # which makes detections rare, as they are with trained weights
    for layer in detector.bbox_head.multi_level_conv_obj:
        layer.bias.data.zero_()  # so that our detector cannot skip any region
    torch.save(detector.state_dict(), weights / "yolox.pth")
    torch.save(torchvision.models.resnet18().state_dict(), weights / "resnet.pth")


@torch.inference_mode()
def extract_features(directory, weights):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    detector = MmdetDetector(CONFIG, torch.load(weights / "yolox.pth"), device)
    resnet = torchvision.models.resnet18().eval().to(device)
    resnet.load_state_dict(torch.load(weights / "resnet.pth"))
    for path in directory.glob("*.mp4"):
        capture, index = cv2.VideoCapture(str(path)), 0
        while capture.grab():
            if index % 3 == 0:
                image = torch.from_numpy(cv2.resize(capture.retrieve()[1], (360, 180))).permute(2, 0, 1)[None].flip(1)
                detector(image, 0.1)
                resnet(image.to(device) / 255)
            index += 1


if __name__ == "__main__":
    (write_inputs if sys.argv[1] == "--prepare" else extract_features)(*map(Path, sys.argv[-2:]), *sys.argv[2:-2])
