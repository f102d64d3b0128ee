"""Measure generation on the ECPIX-5.

    python scripts/measure_generation.py JOB ... [--folder DIR] [--tokens N] [--rtl]

The emulator runs each pass, and the scheduler's estimate gives its cycles. With --rtl, the passes
that a job's figure rests on most are run again on the RTL, which takes minutes for each. The
bundles are those of measure_pretrained.py.
"""

import argparse
import difflib
import json
import re
import resource
import subprocess
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

import matloom
from matloom.host.transport.runner import Runner
from matloom.spec.core import isa

BOARD = {"preset": "ecpix5-85f", "clock_mhz": 130}
HERTZ = BOARD["clock_mhz"] * 1e6
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "How do airplanes stay in the air?",
    "What should I pack for a week in Norway?",
    "Why do cats purr?",
    "How can I become a better listener?",
    "Who built the pyramids?",
    "What is the difference between a virus and a bacterium?",
    "How does a bank make money?",
    "Recommend a board game for four people.",
    "Where does rain come from?",
    "How do I prepare for an exam?",
)
PARAGRAPHS = (
    "The town libary opens at nine on weekdays and at ten on Saturdays. Members may borow up to "
    "eight books at a time, and can renew them twice by telephone.",
    "Our train left the station an hour late, because a tree had fallen across the line. By the "
    "time we reached the coast, the last ferry had already gone.",
    "To make the soup, chop two onions and fry them slowly in buter. Add the carrots and a litre "
    "of stock, and let it simmer untill everything is soft.",
    "The committee met on Tuesday to discuss the new bridge. Most members agreed that the old one "
    "should be kept open for people on foot and on bicycles.",
    "Bees visit thousands of flowers each day. They carry pollen from one plant to the next, and "
    "without them many of our fruit trees would bare no fruit.",
)
REQUESTS = ("Correct the spelling of this paragraph:\n\n", "Repeat this paragraph exactly:\n\n")


class Clock:
    """Lists the programs that run, and can run one again on the RTL."""

    def __init__(self, uses_the_rtl):
        self.programs, self._uses_the_rtl, self._inputs = [], uses_the_rtl, {}
        execute = Runner.execute

        def listed(runner, program, *rest):
            self._emulator = runner.port
            self._inputs[program] = runner.port.read(program.upload_address, program.upload_bytes)
            self.programs.append(program)
            return execute(runner, program, *rest)

        Runner.execute = listed

    def during(self, work):
        """Return the programs that it takes to go through an iterator."""
        start = len(self.programs)
        list(work)
        return self.programs[start:]

    def confirm(self, programs):
        """Run the program that takes most of the time of these on the RTL and on the emulator."""
        if not self._uses_the_rtl:
            return
        counts, emulator = Counter(programs), self._emulator
        program = max(counts, key=lambda each: counts[each] * each.estimated_cycles)
        emulator.write(program.address, program.code)
        emulator.write(program.upload_address, self._inputs[program])
        with matloom.connect("verilator", BOARD) as device:
            rtl, used = device._runner.port, program.placement.end
            rtl.write(0, emulator.read(0, used))
            rtl.write(program.address, program.code)
            limit = 2 * program.estimated_cycles
            emulator.run(program.address, limit)
            cycles = rtl.run(program.address, limit).counters[isa.Counter.CYCLES]
            is_equal = rtl.read(0, used) == emulator.read(0, used)
        print(
            f"on the RTL: {cycles:,} cycles for an estimated {program.estimated_cycles:,}, in a "
            f"program that ran {counts[program]} times and took "
            f"{counts[program] * seconds([program]) / seconds(programs):.0%} of the time; "
            f"its memory {'equals' if is_equal else 'DIFFERS FROM'} the emulator's"
        )


def seconds(programs):
    return sum(program.estimated_cycles for program in programs) / HERTZ


def pretrained():
    import measure_pretrained  # which takes long, since it imports torch

    return measure_pretrained


def smol(folder):
    path = folder / "SmolLM2-135M-Instruct.loom"
    return matloom.connect("emu", BOARD).load(
        matloom.load(path) if path.exists() else pretrained().smol(folder)
    )


def chat_speed(net, texts, tokens):
    """Each answer is timed from its first token."""
    counts, times, programs = [], [], []
    for text in texts:
        stream = matloom.generate(net, [{"role": "user", "content": text}], tokens)
        next(stream)
        before, own = stream.tokens, CLOCK.during(stream)
        counts.append(stream.tokens - before)
        times.append(seconds(own))
        programs += own
    print(f"{sum(counts) / sum(times):.2f} tokens/s; each: {np.divide(counts, times).round(1)}")
    shortest = [{"role": "user", "content": min(texts, key=len)}]
    plain = matloom.generate(net, shortest, 3, stop=(), drafts=False)
    *_, last = (CLOCK.during(islice(plain, 1)) for _ in range(3))
    print(f"with no drafts, at best: {1 / seconds(last):.2f} tokens/s")
    CLOCK.confirm(programs)


def questions(folder, tokens):
    chat_speed(smol(folder), QUESTIONS, tokens)


def quotations(folder, tokens):
    chat_speed(smol(folder), [REQUESTS[n % 2] + x for n, x in enumerate(PARAGRAPHS)], tokens)


def many_prompts(folder, tokens):
    lines = (Path(__file__).parents[1] / "examples" / "sentences.txt").read_text().splitlines()
    starts = [" ".join(line.split()[:2]) for line in lines[:16]]
    net = smol(folder)
    for most, drafts in ((tokens, True), (1, False), (2, False)):
        start, kept = len(CLOCK.programs), net.kept
        count = sum(each.tokens for each in matloom.generate_all(net, starts, most, drafts=drafts))
        # The first program of a new cache clears it.
        programs = CLOCK.programs[start + (net.kept is not kept) :]
        if drafts:
            print(
                f"{count} tokens, with the prompts' pass: {count / seconds(programs):.1f} a second"
            )
        elif most == 1:
            of_the_prompts = len(programs)
    step = programs[of_the_prompts:]
    print(f"their second tokens, with no drafts: {len(starts) / seconds(step):.1f} a second")
    CLOCK.confirm(step)


def long_prompt(folder, tokens):
    net, start = smol(folder), time.process_time()
    stream = matloom.generate(net, list(range(1000, 2000)), 5, stop=(), drafts=False)
    prompt, times = CLOCK.during(islice(stream, 1)), [time.process_time()]
    for _ in range(4):
        token = CLOCK.during(islice(stream, 1))
        times.append(time.process_time())
    print(f"the prompt: {seconds(prompt):.2f} s; then {1 / seconds(token):.2f} tokens/s")
    print(
        f"emu: the prompt {times[0] - start:.1f} CPU s; its next tokens {np.diff(times).round(2)}"
    )
    print(f"at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
    CLOCK.confirm(token)
    CLOCK.confirm(prompt)


def emulator(folder, tokens):
    stream = matloom.generate(smol(folder), list(range(1000, 1004)), 14, stop=(), drafts=False)
    times = [time.process_time() for _ in stream]
    print(f"emu: a token takes {np.median(np.diff(times)):.3f} CPU s")


def llama_cpp(folder, tokens):
    """Time the same model at 4 bits on one core. It needs llama.cpp's programs, and gguf."""
    wide, narrow = folder / "smol-f32.gguf", folder / "smol-q4_0.gguf"
    if not narrow.exists():
        write_gguf(wide)
        subprocess.run(
            ["llama-quantize", wide, narrow, "Q4_0", "1"], check=True, capture_output=True
        )
        wide.unlink()

    # A shared machine slows the wall clock, so runs of different lengths give the CPU's seconds.
    def cpu_seconds(prompt, new):
        words = [
            "llama-bench",
            "-m",
            narrow,
            "-t",
            1,
            "-r",
            1,
            "--no-warmup",
            "-p",
            prompt,
            "-n",
            new,
        ]
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        subprocess.run(list(map(str, words)), check=True, capture_output=True)
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before

    start = cpu_seconds(0, 1)
    print(f"llama.cpp: {128 / (cpu_seconds(0, 129) - start):.0f} tokens/s")
    print(f"a prompt of 1,000 tokens: {cpu_seconds(1000, 0) - start:.1f} s")


def write_gguf(path):
    """Write SmolLM2 for timing alone: with no tokenizer, and its rotary pairs as they lie."""
    import gguf
    import huggingface_hub
    import safetensors

    config = json.loads(Path(huggingface_hub.hf_hub_download(SMOL, "config.json")).read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    weights = Path(huggingface_hub.hf_hub_download(SMOL, "model.safetensors")).read_bytes()
    for name, tensor in safetensors.deserialize(weights):
        # A bfloat16 is the upper half of a float32.
        values = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
        writer.add_tensor(names.get_name(name, [".weight"]), values.reshape(tensor["shape"]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def beams(folder, tokens):
    import transformers

    jobs = pretrained()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(jobs.T5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(jobs.T5)
    net = matloom.connect("emu", BOARD).load(jobs.t5(folder))
    texts = [jobs.REQUEST + sentence for sentence in jobs.UNSEEN]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=tokens, num_beams=4)
    theirs = tokenizer.batch_decode(ids, skip_special_tokens=True)
    ours = matloom.generate_all(net, texts, tokens, num_beams=4)
    same = sum(a.text.strip() == b.strip() for a, b in zip(ours, theirs, strict=True))
    print(f"transformers' text on {same} of {len(texts)}")

    for a, b in zip(ours, theirs, strict=True):
        if a.text.strip() != b.strip():
            print(f"  {a.text!r} for {b!r}")

    def steps(width, most):
        return CLOCK.during(matloom.generate(net, texts[0], most, num_beams=width, drafts=False))

    greedy, wide = (steps(width, 5)[len(steps(width, 1)) :] for width in (1, 4))
    print(f"a step of 4 beams takes {seconds(wide) / seconds(greedy):.2f} times a greedy one")
    CLOCK.confirm(greedy)
    CLOCK.confirm(wide)


def timestamps(folder, tokens):
    import soundfile
    import soxr
    import transformers

    jobs = pretrained()
    parts = [soundfile.read(path) for path in jobs.spoken(folder / "long", jobs.UNSEEN * 2)]
    sound = soxr.resample(np.concatenate([samples for samples, _ in parts]), parts[0][1], 16000)
    soundfile.write(path := folder / "long.wav", sound := sound[: 120 * 16000], 16000, "FLOAT")

    processor = transformers.AutoProcessor.from_pretrained(jobs.WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(jobs.WHISPER)
    uncut = {"truncation": False, "padding": "longest", "return_tensors": "pt"}
    features = processor(sound, sampling_rate=16000, **uncut).input_features
    [theirs] = model.generate(features, return_timestamps=True, return_segments=True)["segments"]
    net = matloom.connect("emu", BOARD).load(jobs.whisper(folder))
    stream = matloom.generate(net, path, timestamps=True)
    texts = "".join(stream), "".join(processor.decode(each["tokens"]) for each in theirs)

    words = [re.findall(r"\w+", text.lower()) for text in texts]
    blocks = difflib.SequenceMatcher(None, *words, autojunk=False).get_matching_blocks()
    print(f"transformers' words: {sum(block.size for block in blocks)} of {len(words[1])}")
    ours = np.array([segment[:2] for segment in stream.segments])
    errors = [abs(ours - [float(x["start"]), float(x["end"])]).max(1).min() for x in theirs]
    print(f"its segments within 0.2 s: {np.sum(np.round(errors, 2) <= 0.2)} of {len(theirs)}")


JOBS = questions, quotations, many_prompts, long_prompt, emulator, llama_cpp, beams, timestamps

if __name__ == "__main__":
    by_name = {job.__name__: job for job in JOBS}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="+", choices=by_name)
    parser.add_argument("--folder", type=Path, default=Path("build/pretrained"))
    parser.add_argument("--tokens", type=int, default=48, help="most tokens of each answer")
    parser.add_argument("--rtl", action="store_true", help="run the chief passes on the RTL too")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    CLOCK = Clock(args.rtl)
    for chosen in args.jobs:
        by_name[chosen](args.folder, args.tokens)
