"""Steps of many sequences, texts that come and go, and drafts."""

import numpy as np
import pytest

import matloom
from matloom.host.generate.cache import Entry, KVCache
from matloom.host.generate.costs import Costs
from matloom.host.generate.decoder import Decoder
from matloom.host.generate.drafts import Drafter, Guess, Habits
from matloom.host.generate.engine import TextEngine
from matloom.host.generate.settings import Settings
from matloom.host.generate.texts import TextRequest
from matloom.host.transport.runner import Runner
from matloom.tasks.prompts import PromptReader
from tests.host.decoding import Stepper
from tests.test_generation import bundle

PROMPT = [5, 17, 42]


@pytest.fixture
def net():
    with matloom.connect("emu") as device:
        yield device.load(bundle("all logits"))


@pytest.fixture
def steps(monkeypatch):
    """The entries of each step so far."""
    seen, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda self, x: seen.append(x) or step(self, x))
    return seen


@pytest.fixture
def free_rows(monkeypatch):
    """In so small a model, a guess would seldom be worth its row."""
    monkeypatch.setattr(Costs, "_cycles", lambda self, shape: 1)


def finish(engine):
    while engine.is_busy:
        engine.step()


def test_copies_share_cells_until_the_last_is_freed():
    cache = KVCache(4)
    first = cache.new()
    cache.add(Entry(first, position, token) for position, token in enumerate([7, 8, 9]))
    second = cache.copy(first)
    cache.cut(second, 1)
    cache.add([Entry(second, 1, 5)])
    assert [cache.tokens_of(each) for each in (first, second)] == [[7, 8, 9], [7, 5]]
    with pytest.raises(matloom.CapacityError, match="full at 4 tokens"):
        cache.add([Entry(second, 2, 6)])
    cache.free(first)
    assert (cache.used, cache.end) == (2, 4)
    cache.compact()
    assert (cache.end, cache.tokens_of(second)) == (2, [7, 5])
    with pytest.raises(matloom.MatloomError, match="Position 3 does not follow"):
        cache.add([Entry(second, 3, 6)])


def test_one_step_reads_a_prompt_goes_on_with_another_and_checks_a_tree():
    stepper = Stepper(matloom.connect("emu").load(bundle("llama")), 48)
    stepper.extend((old := stepper.new(), [1, 2, 3]))
    new, left, right, below = (stepper.new() for _ in range(4))
    stepper.step(
        [
            Entry(new, 0, 9),
            Entry(old, 3, 4, best=1),
            Entry(left, 4, 5, best=3, branches_from=old),
            Entry(new, 1, 8, best=2),
            Entry(right, 4, 6, best=1, branches_from=old),
            Entry(below, 5, 7, best=1000, branches_from=right),
        ]
    )
    assert stepper.cache.tokens_of(below) == [1, 2, 3, 4, 6, 7]


def test_a_program_made_under_a_causal_mask_serves_cells_that_are_out_of_order():
    net = matloom.connect("emu", {"block_rows": 8}).load(bundle("all logits"))
    stepper = Stepper(net, 32)
    stepper.extend((first := stepper.new(), range(17)), (second := stepper.new(), range(15)))
    stepper.cache.free(first)
    # The pass has the same shape, and its rows now take the cells below their own past.
    stepper.extend((second, range(16)), (stepper.new(), [1]))
    assert len(stepper.decoder.shapes_run) == 1


@pytest.mark.slow
def test_a_long_prompt_is_read_in_passes_that_share_programs():
    net = matloom.connect("emu").load(bundle("llama"))
    stepper = Stepper(net, 200)
    stepper.extend((stepper.new(), [n % 50 for n in range(200)]))
    assert sorted(shape[:2] for shape in stepper.decoder.shapes_run) == [(64, 0), (80, 1)]


def test_deep_in_a_text_masks_are_cut_and_values_are_transposed_on_the_array(monkeypatch):
    programs, execute = [], Runner.execute
    monkeypatch.setattr(Runner, "execute", lambda self, x: programs.append(x) or execute(self, x))
    stepper = Stepper(matloom.connect("emu", "ecpix5-85f").load(bundle("llama")), 630)
    stepper.extend((stepper.new(), [n % 50 for n in range(630)]))
    shapes = sorted((rows, len(window)) for rows, _, window in stepper.decoder.shapes_run)
    assert shapes == [(1, 640), (64, 256), (64, 512), (64, 672)]
    steps = [step for program in programs for step in program.steps]
    assert {step.operation.open_keys for step in steps} == {0, 256, 512}
    assert any(step.buffer and step.buffer.name == "identity" for step in steps)


def test_cells_move_into_the_gaps_that_others_leave(net):
    stepper = Stepper(net, 40, texts=3)
    *gone, stays = sequences = [stepper.new() for _ in range(3)]
    stepper.extend(*((each, range(n, n + 36)) for n, each in enumerate(sequences)))
    for sequence in gone:
        stepper.cache.free(sequence)
    before = net.stats.macs
    stepper.extend((stays, [1]))
    assert stepper.cache.end == 37
    assert net.stats.macs - before < before / 10


def come_and_go(bundle, seed, count, sources=(None,)):
    """Add and cancel texts of all kinds at random, in a cache that holds about three."""
    rng, own = np.random.default_rng(seed), PromptReader(bundle).settings or Settings()
    kinds = [{}, {}, {"do_sample": True, "top_k": 3}, {"num_beams": 2}, {"repetition_penalty": 2}]
    requests = []
    for number in range(count):
        # Short alphabets make prompts that start alike, and guesses that come true.
        ids = [] if sources[0] else rng.integers(5, 7, rng.integers(1, 12)).tolist()
        settings = Settings(decoder_start=own.decoder_start, **kinds[number % len(kinds)])
        source = sources[number % len(sources)]
        requests.append(TextRequest(ids, int(rng.integers(4, 12)), settings, number, source))

    with matloom.connect("emu") as device:
        net = device.load(bundle)
        plain = TextEngine(net, 32, source=sources[0], cache=False)
        alone = [plain.add(request) for request in requests]
        finish(plain)
        engine, texts, most_at_once = TextEngine(net, 32, 2, sources[0]), [], 0
        # The second time, the engine knows the model's habits.
        waiting = requests * 2
        while waiting or engine.is_busy:
            if waiting and rng.random() < 0.6:
                texts.append(engine.add(waiting.pop(0)))
            if texts and rng.random() < 0.1:
                engine.cancel(texts[-rng.integers(1, min(len(texts), 3) + 1)])
            if rng.random() < 0.05:
                device._runner.vacate(range(device.arch.memory_bytes))
            most_at_once = max(most_at_once, len(engine.step()))

    assert most_at_once > 1
    for text, wanted in zip(texts, alone * 2, strict=True):
        if text.stop_reason == "cancelled":
            assert text.tokens == wanted.tokens[: len(text.tokens)]
        else:
            assert (text.tokens, text.stop_reason) == (wanted.tokens, wanted.stop_reason)
    return texts


def test_texts_that_come_and_go_get_the_tokens_that_they_get_alone(steps, free_rows):
    texts = come_and_go(bundle("all logits"), seed=0, count=10)
    assert {text.stop_reason for text in texts} == {"length", "cancelled"}
    guessed = (entry for entries in steps for entry in entries if entry.branches_from is not None)
    assert any(entry.best for entry in guessed)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "by hand", "bigram"])
@pytest.mark.parametrize("seed", range(1, 6))
def test_many_more_texts_come_and_go(name, seed, free_rows):
    come_and_go(bundle(name), seed, count=30)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1, "top_k": 3, "seed": 1}], ids=["best", "sampled"]
)
def test_drafts_save_steps_and_change_no_token(net, steps, free_rows, options):
    plain = list(matloom.generate(net, PROMPT, 16, drafts=False, **options))
    assert len(steps) == 16
    # The first answer teaches the habits that the second is guessed from.
    for _ in range(2):
        steps.clear()
        assert list(matloom.generate(net, PROMPT, 16, **options)) == plain
    assert len(steps) <= 8


def test_the_tokens_before_a_wrong_one_come_with_drafts_too(net, free_rows, monkeypatch):
    def is_right(self, text, suspects):
        if len(text.tokens) == right:
            text.error = matloom.MatloomError("This token is wrong.")
        return text.error is None

    for _ in range(2):
        whole = list(matloom.generate(net, PROMPT, 8))
    monkeypatch.setattr(TextEngine, "_is_right", is_right)
    # Some of these fall within a step.
    for right in range(2, 7):
        found = []
        with pytest.raises(matloom.MatloomError, match="token is wrong"):
            found.extend(matloom.generate(net, PROMPT, 8))
        assert found == whole[:right]


def test_guesses_that_would_cost_more_than_they_save_are_left_out(net, steps):
    """Here a row's share of the link alone takes longer than all the weights."""
    list(matloom.generate(net, [5, 6, 5, 7, 5], 6))
    assert [len(entries) for entries in steps] == [5, 1, 1, 1, 1, 1]


def test_unlikely_guesses_do_not_take_a_pass_past_sixteen_rows(net, steps, free_rows, monkeypatch):
    for chance, rows in ((0.3, 16), (0.9, 20)):
        monkeypatch.setattr(Drafter, "guesses", lambda *_, x=chance: iter([Guess(x, (7,))]))
        engine = TextEngine(net, 8, texts=10)
        for token in range(10):
            engine.add(TextRequest([token], most=4))
        engine.step()
        assert len(steps[-1]) == rows


def test_a_drafter_follows_a_quotation_and_gives_up_on_noise():
    drafter, quoted = Drafter(Habits()), [*range(20), 99, *range(8)]
    assert [guess.path for guess in drafter.guesses(quoted, 3)] == [(8,), (8, 9), (8, 9, 10)]
    noise = np.random.default_rng(0).integers(40, size=600).tolist()
    for length in range(1, len(noise)):
        drafter.observe(noise[:length], noise[length])
    assert next(drafter.guesses(noise, 1)).chance < 0.05


def test_a_bad_request_or_a_failed_step_harms_no_other_text(net, monkeypatch):
    engine = TextEngine(net, 16)
    text = engine.add(TextRequest(PROMPT, 5))
    engine.step()
    for request, message in [
        (TextRequest([10**6], 2), "outside a table"),
        (TextRequest([], 2), "empty"),
        (TextRequest([1], 10**4), "ask for fewer tokens"),
    ]:
        with pytest.raises(matloom.MatloomError, match=message):
            engine.add(request)

    def fail(*_):
        raise matloom.DeviceError("The cable is out.")

    with monkeypatch.context() as patch, pytest.raises(matloom.DeviceError):
        patch.setattr(net._runner.port, "run", fail)
        engine.step()
    finish(engine)
    assert text.tokens == list(matloom.generate(net, PROMPT, 5, cache=False))


def test_two_models_generate_in_turns_and_keep_their_caches():
    with matloom.connect("emu") as device:
        nets = [device.load(bundle(name)) for name in ("by hand", "all logits")]
        streams = [matloom.generate(net, PROMPT, 4, drafts=False) for net in nets]
        macs = [[net.stats.macs for net in nets] for _ in zip(*streams, strict=True)]
    assert (np.ptp(np.diff(macs, axis=0), axis=0) == 0).all()
