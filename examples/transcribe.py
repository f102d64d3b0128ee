"""Speech to text, with the encoder and the decoder both on the core.

    matloom export hf:openai/whisper-tiny --calibrate recordings/ -o whisper.loom
    python examples/transcribe.py whisper.loom talk.wav interview.flac [--on TARGET]

A recording may have any rate and length. It needs no torch.
`matloom generate whisper.loom --input talk.wav` does the same with no code.
"""

import argparse
import sys
from pathlib import Path

import matloom


def main(argv=None):
    parser = argparse.ArgumentParser(description="Write down what is said in some recordings.")
    parser.add_argument("bundle")
    parser.add_argument("recordings", nargs="+", type=Path)
    parser.add_argument("--on", default="emu", help="emu, sim, or a board's port or address")
    parser.add_argument("--arch", default="ecpix5-85f")
    args = parser.parse_args(argv)

    with matloom.connect(args.on, args.arch) as device:
        net = device.load(matloom.load(args.bundle))
        for path in args.recordings:
            stream = matloom.generate(net, path)
            text = "".join(map(str, stream)).strip()
            print(f"{path.name}: {text}{' [cut short]' * (stream.stop_reason == 'length')}")
            if net.stats.cycles:  # The emulator counts none.
                seconds = net.stats.cycles / (net.arch.clock_mhz * 1e6)
                print(f"{stream.tokens} tokens in {seconds:.2f} s of the core's time")


if __name__ == "__main__":
    try:
        main()
    except matloom.MatloomError as error:
        sys.exit(f"error: {error}")
