"""Print, as a line of JSON for each photograph, what DETR detects in PyTorch and on the emulator.

Usage: python -m tests.detectors.detr PHOTOGRAPH...
"""

import json
import sys

import transformers

import matloom

NAME = "facebook/detr-resnet-50"


def detections(pipe, photograph):
    # The pipeline cuts corners to whole pixels, and one of those is a seventh of a small box.
    pipe._get_bounding_box = lambda box: box.tolist()
    found = pipe(photograph, threshold=0.5)
    return [(each["label"], each["score"], each["box"]) for each in found]


if __name__ == "__main__":
    ours = matloom.pipeline(f"hf:{NAME}", arch="kv260")
    theirs = transformers.pipeline("object-detection", NAME)
    for photograph in sys.argv[1:]:
        line = {"theirs": detections(theirs, photograph), "ours": detections(ours, photograph)}
        print(json.dumps(line | {"host_ops": ours.model.net.stats.host_ops}), flush=True)
