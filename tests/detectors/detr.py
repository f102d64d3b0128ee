"""Print, as a line of JSON for each photograph, what DETR detects in PyTorch and on the emulator.

Usage: python -m tests.detectors.detr BUNDLE PHOTOGRAPH...
The bundle is exported if it is missing.
"""

import json
import sys
import time
from pathlib import Path

import torch

NAME = "facebook/detr-resnet-50"


def main(path, *photographs):
    # timm imports torchvision, which registers these two, and lacks them beside a CPU build.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    import transformers

    import matloom
    from matloom.data.pictures import opened

    if not Path(path).exists():
        matloom.export_model(f"hf:{NAME}").save(path)
        print(f"Exported after {time.process_time():.0f} CPU seconds", file=sys.stderr)
    model = transformers.AutoModelForObjectDetection.from_pretrained(NAME)
    processor = transformers.AutoImageProcessor.from_pretrained(NAME, backend="pil")

    def detections(outputs, picture):
        outputs = transformers.utils.ModelOutput(outputs)
        size = [(picture.height, picture.width)]
        (found,) = processor.post_process_object_detection(outputs, 0.5, size)
        rows = zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
        return [(model.config.id2label[label], score, box) for label, score, box in rows]

    with matloom.connect("emu", arch="kv260") as device, torch.no_grad():
        net = device.load(matloom.load(path))
        for photograph in photographs:
            picture = opened(Path(photograph))
            inputs = dict(processor(picture, return_tensors="pt"))
            theirs, ours = (detections(dict(each(**inputs)), picture) for each in (model, net))
            line = {"name": Path(photograph).name, "host_ops": net.stats.host_ops}
            line |= {"theirs": theirs, "ours": ours, "seconds": round(time.process_time())}
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
