"""A chat in the terminal, with a model's keys and values kept on the core between turns.

    matloom export hf:HuggingFaceTB/SmolLM2-135M-Instruct --calibrate examples/sentences.txt \
        --weight-bits 4 -o smol.loom
    python examples/chat.py smol.loom [--on TARGET] [--system TEXT]

It needs no torch. `matloom generate smol.loom --chat` does the same with no code.
"""

import argparse
import sys

import matloom


def main(argv=None):
    parser = argparse.ArgumentParser(description="Chat with a bundle of a language model.")
    parser.add_argument("bundle")
    parser.add_argument("--on", default="emu", help="emu, sim, or a board's port or address")
    parser.add_argument("--arch", default="ecpix5-85f")
    parser.add_argument("--system", help="tells the model how to behave")
    parser.add_argument("--tokens", type=int, default=200, help="most tokens of an answer")
    args = parser.parse_args(argv)

    messages = [{"role": "system", "content": args.system}] if args.system else []
    with matloom.connect(args.on, args.arch) as device:
        net = device.load(matloom.load(args.bundle))
        print("Type a message, and press Enter. Ctrl-D ends the chat.", file=sys.stderr)
        for line in filter(str.strip, sys.stdin):
            messages.append({"role": "user", "content": line.strip()})
            # The whole conversation is given each time, and the core computes only what is new.
            stream, answer = matloom.generate(net, messages, args.tokens), ""
            for piece in stream:
                print("".join(c for c in piece if c.isprintable() or c == "\n"), end="", flush=True)
                answer += piece
            print(" [cut short]" if stream.stop_reason == "length" else "")
            messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    try:
        main()
    except matloom.MatloomError as error:
        sys.exit(f"error: {error}")
