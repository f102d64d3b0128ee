"""Chat, several prompts at once and 4-bit weights, on one tiny Llama with a chat template."""

import io
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import transformers

import matloom
from examples import chat as example
from matloom.cli import main
from matloom.data import chat
from matloom.data.chat import ChatTemplate
from matloom.export.own_text import own_text
from matloom.host.generate.steps import Room, Steps
from matloom.host.schedule import lay_out
from matloom.spec.core.arch import Arch
from matloom.spec.model.language import LanguageModel
from matloom.spec.model.packed import PackedWeights
from matloom.tasks.prompts import PromptReader
from tests.export.sources import folders
from tests.host.decoding import Stepper

TEMPLATE = """{% for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("No tools here") }}{% endif %}
{{ cls_token }} {{ message.role[0] }} : {% generation %}{{ message.content }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ cls_token }} a :{% endif %}"""
ROTARY = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
PROMPTS = ["a b", "c d e f g h i j k", "z", "q r s t"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four heads share two of keys and values, and the rotary factors change past 40 tokens."""
    folder = tmp_path_factory.mktemp("chat") / "model"
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"max_position_embeddings": 40, "rope_parameters": ROTARY}
    folders.save(folder, "LlamaForCausalLM", **sizes, tie_word_embeddings=True, eos_token_id=None)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    letters = np.random.default_rng(0).choice(folders.WORDS[5:31], (8, 20))
    (folder / "texts.txt").write_text("\n".join(map(" ".join, letters)))
    # So few random weights are at 9.6 dB with 4 bits. The tests are of the bundle's own bits.
    words = "--calibrate", folder / "texts.txt", "--weight-bits", 4, "--tolerance", 5
    words += "-o", folder / "model.loom"
    assert main(["export", f"hf:{folder}", *map(str, words)]) == 0
    return folder


@pytest.fixture
def bundle(folder):
    return matloom.load(folder / "model.loom")


@pytest.fixture
def net(bundle):
    with matloom.connect("emu") as device:
        yield device.load(bundle)


def said(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def test_a_conversation_becomes_the_ids_that_transformers_gives(folder, net):
    messages = said("a b", "c", "d e")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    wanted = tokenizer.decode(list(matloom.generate(net, ids, 4)), skip_special_tokens=True)
    answer = matloom.generate(net, messages, 4)
    assert answer.stop_reason is None
    assert "".join(answer) == wanted != ""
    assert (answer.tokens, answer.stop_reason) == (4, "length")


def test_parts_tools_and_a_system_message_reach_the_template(bundle):
    with_tools = "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}" + TEMPLATE
    reader = PromptReader(bundle, tools=[{"name": "x"}, {"name": "y"}])
    reader.template = replace(reader.template, source=with_tools)
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    [prompt] = reader.read([{"role": "system", "content": "z"}, *said(parts)], 1)
    assert reader.tokenizer.text(prompt.ids) == "x y s : z u : a b a :"
    [plain] = PromptReader(bundle).read_all(["a b"], 1, chat=True, system="z")
    assert plain.ids == prompt.ids[2:]
    with pytest.raises(matloom.MatloomError, match="reads only text"):
        reader.read(said([{"type": "image_url", "image_url": "x"}]), 1)
    with pytest.warns(UserWarning, match="no place for tools"):
        PromptReader(bundle, tools=[{"name": "x"}]).read(said("a"), 1)


def test_a_call_with_no_content_reaches_the_template_as_it_is():
    source = "{% if messages[0].content is none %}{{ messages[0].tool_calls[0].name }}{% endif %}"
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "x"}]}
    assert ChatTemplate(source, {}).render([[chat.checked_message(call)]]) == ["x"]


def test_a_second_turn_computes_only_what_is_new(net):
    first = "a b c d e f g h i j k l m n o"
    messages = said(first, "".join(matloom.generate(net, said(first), 2)), "p")
    kept = "".join(matloom.generate(net, messages, 2)), net.stats.macs
    net(input_ids=[[1]], attention_mask=[[1]])  # which writes over the keys and values
    afresh = "".join(matloom.generate(net, messages, 2)), net.stats.macs
    assert kept[0] == afresh[0]
    assert kept[1] < 0.7 * afresh[1]


def test_the_command_and_the_example_hold_a_conversation(cli, folder, net, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("a b\n\nc\n"))
    figures = cli("generate", folder / "model.loom", "--chat", "--tokens", 2, "--json").json
    first = "".join(matloom.generate(net, said("a b"), 2))
    assert figures["texts"] == [first, "".join(matloom.generate(net, said("a b", first, "c"), 2))]
    assert figures["tokens"] == 4
    monkeypatch.setattr("sys.stdin", io.StringIO("a b\nc\n"))
    example.main([str(folder / "model.loom"), "--tokens", "2"])
    assert capsys.readouterr().out.splitlines() == [f"{x} [cut short]" for x in figures["texts"]]


def test_the_command_hints_at_the_template_and_says_why_it_stopped(cli, folder):
    result = cli("generate", folder / "model.loom", "--tokens", 1, "a b")
    assert "Try --chat" in result.err and "raise --tokens" in result.err


def test_several_prompts_get_their_own_tokens_and_end_at_different_times(cli, bundle, tmp_path):
    with matloom.connect("emu") as device:
        ids = [2, *map(folders.WORDS.index, PROMPTS[0].split()), 3]
        end = list(matloom.generate(device.load(bundle), ids, 2))[-1]
    settings = {"generation": f'{{"eos_token_id": {end}}}'}
    replace(bundle, metadata=bundle.metadata | settings).save(path := tmp_path / "ends.loom")
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    options = "--tokens", 4, "--json"
    together = cli("generate", path, "--prompts", tmp_path / "prompts.txt", *options).json
    alone = [cli("generate", path, prompt, *options).json for prompt in PROMPTS]
    assert together["texts"] == [each["text"] for each in alone]
    assert together["stop_reasons"] == [each["stop_reason"] for each in alone]
    assert set(together["stop_reasons"]) == {"end", "length"}


def test_python_answers_several_prompts_as_the_command_does(cli, folder, bundle, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    words = "generate", folder / "model.loom", "--prompts", file, "--chat", "--tokens", 3
    wanted = cli(*words, "--json").json
    with matloom.connect("emu") as device:
        net = device.load(bundle)
        for prompts in (PROMPTS, file):
            found = matloom.generate_all(net, prompts, 3, chat=True)
            assert [each.text for each in found] == wanted["texts"]
            assert [(each.tokens, each.stop_reason) for each in found] == [(3, "length")] * 4
        [ids] = matloom.generate_all(net, [[5, 6]], 3)
        assert ids.text == list(matloom.generate(net, [5, 6], 3))


@pytest.mark.slow
def test_on_the_rtl_several_texts_have_the_graphs_logits_and_share_the_weights(bundle):
    with matloom.connect("verilator") as device:
        stepper = Stepper(device.load(bundle), 8, texts=3)
        stepper.extend(*((stepper.new(), ids) for ids in ([5, 6, 7], [8], [9, 10, 11, 12, 13])))


def test_a_model_adds_varied_text_of_its_own_to_a_small_calibration(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    given = {"input_ids": np.array([[5, 6, 7]]), "attention_mask": np.array([[1, 1, 0]])}
    ids = np.concatenate([batch["input_ids"] for batch in own_text(model, [given])])
    assert ids.shape[1] == 40 and (ids[:, :2] == [5, 6]).all()
    assert len(np.unique(ids, axis=0)) == len(ids) > 32
    assert own_text(model.model, [given]) == []


def test_heads_that_share_keys_and_values_store_them_once(bundle):
    layouts = Steps(LanguageModel(bundle.graph)).layouts(Room(32, 0, 1)).values()
    assert [layout.state.args["shape"] for layout in layouts] == [(2 * 32, 16)] * 2


def test_the_tied_head_is_stored_once_in_4_bits(bundle):
    head = [node.args["weight"] for node in bundle.graph.nodes if node.op == "linear"][-1]
    assert isinstance(head, PackedWeights)
    assert len(lay_out(bundle.graph, Arch()).tied) == 1
    wide = lay_out(bundle.graph, Arch(rows=12))
    assert not wide.tied and wide.size > lay_out(bundle.graph, Arch()).size + head.size


def test_the_cache_follows_rotary_factors_that_depend_on_the_length(net):
    ids = np.random.default_rng(0).integers(5, 31, 43).tolist()
    stepper = Stepper(net, 43, texts=2)
    stepper.extend((long := stepper.new(), ids[:32]))
    stepper.cache.cut(short := stepper.cache.copy(long), 3)
    for length in (33, 41, 42):
        stepper.extend((long, ids[len(long) : length]), (short, [7]))


def test_a_stop_string_ends_the_text_before_it_even_across_tokens(cli, folder, net):
    options = {"temperature": 5, "seed": 0}
    whole = "".join(matloom.generate(net, said("a b"), 8, **options))
    stop = whole[4:7]
    answer = matloom.generate(net, said("a b"), 8, stop=["never", stop], **options)
    assert "".join(answer) == whole[: whole.index(stop)] != whole
    assert answer.stop_reason == "end" and answer.tokens < 8
    # Text that only starts like a stop string comes out in the end.
    assert "".join(matloom.generate(net, said("a b"), 8, stop=whole[-2:] + "?", **options)) == whole
    words = "generate", folder / "model.loom", "a b", "--chat", "--temperature", 5, "--seed", 0
    assert cli(*words, "--stop", stop, "--tokens", 8).out == whole[: whole.index(stop)] + "\n"


def test_top_p_and_a_repetition_penalty_replace_the_models_own(net):
    greedy = list(matloom.generate(net, [5], 6))
    assert list(matloom.generate(net, [5], 6, temperature=50, top_p=1e-6, seed=0)) == greedy
    assert list(matloom.generate(net, [5], 6, temperature=50, seed=0)) != greedy
    assert len({5, *matloom.generate(net, [5], 12, repetition_penalty=1e6)}) == 13


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (TEMPLATE, "No tools here"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "ran for",
        ),
    ],
)
def test_a_template_that_fails_or_strays_is_stopped_and_explained(source, cause, monkeypatch):
    if cause == "ran for":
        monkeypatch.setattr(chat, "_MOST_SECONDS", 0.5)
    with pytest.raises(matloom.MatloomError, match=cause):
        ChatTemplate(source, {}).render([[{"role": "tool", "content": "a"}]])


def test_a_message_stays_text():
    text = "{{ 7 * 7 }} \u20ac <b> \ud800"
    rendered = ChatTemplate("{{ messages[0].content }}", {}).render([said(text)])
    assert rendered == [text]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Give one of"),
        (["a", "--prompts", "x"], "Give one of"),
        (["--input", "x"], "no encoder"),
    ],
)
def test_the_command_names_what_it_lacks(cli, folder, words, cause):
    result = cli("generate", folder / "model.loom", *words)
    assert result.status == 2 and cause in result.err


def test_a_kept_template_goes_on_after_a_conversation_that_it_refused():
    source = "{{ messages[0].content or raise_exception('Say something') }}"
    with closing(chat.TemplateProcess(ChatTemplate(source, {}))) as process:
        assert process.render([said("a\nb")]) == ["a\nb"]
        with pytest.raises(matloom.MatloomError, match="Say something"):
            process.render([said("")])
        assert process.render([said("c"), said("d")]) == ["c", "d"]


@pytest.mark.filterwarnings("ignore:This model was tuned to chat")
def test_a_stop_string_may_be_a_special_token(net):
    options = {"temperature": 5, "seed": 0}
    ids = list(matloom.generate(net, PromptReader(net.bundle).read("a b", 1)[0].ids, 20, **options))
    place = next(n for n, token in enumerate(ids) if token < len(folders.SPECIAL))
    answer = matloom.generate(net, "a b", 20, stop=folders.SPECIAL[ids[place]], **options)
    assert "".join(answer) == "".join(matloom.generate(net, "a b", place, **options))
    assert (answer.stop_reason, answer.tokens) == ("end", place + 1)
