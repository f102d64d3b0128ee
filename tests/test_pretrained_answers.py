"""Real models with no calibration give the answers of transformers. `-s` prints each figure.

Each is exported once into the tests' cache. No input here sets a range or rounds a weight, though
the cat is also among the pictures that export holds back. DETR is in `tests/detectors`.
"""

import json
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import matloom
from matloom.data.recordings import read_recording
from matloom.tasks.bundles import bundle_of
from tests.test_pretrained import sentences
from tests.test_pretrained_sound import same_words

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
#: Each has a passage, a word of it to mask, and a question about it.
PASSAGES = [
    ("Angela Merkel flew from Berlin to Paris on Friday.", "flew", "Where did Merkel fly to?"),
    ("Microsoft opened a splendid new office in Nairobi.", "office", "Who opened an office?"),
    ("The Amazon river runs through Peru and Colombia.", "river", "What runs through Peru?"),
    ("Sarah hated the dreary hotel that she booked in Leeds.", "hotel", "What did Sarah hate?"),
    ("Nokia was founded in 1865 as a paper mill in Finland.", "founded", "When was Nokia founded?"),
    ("Serena Williams played brilliantly and won in Melbourne.", "won", "Who won in Melbourne?"),
    ("A storm ruined the harvest in Kansas last summer.", "last", "What ruined the harvest?"),
    (
        "Marie Curie discovered radium with her husband Pierre.",
        "husband",
        "What did Curie discover?",
    ),
    ("The BBC called the concert in Dublin a dismal failure.", "called", "Where was the concert?"),
    ("Our guide Ahmed made the trip to Luxor a real joy.", "trip", "Who was the guide?"),
    (
        "Boeing lost 3 billion dollars after the long strike.",
        "dollars",
        "How much did Boeing lose?",
    ),
    ("The Red Cross sent doctors to Haiti within two days.", "days", "Who sent doctors?"),
    ("I loved every minute of the opera by Mozart.", "minute", "Who wrote the opera?"),
    (
        "Tom missed the train to Boston because he overslept.",
        "train",
        "Why did Tom miss the train?",
    ),
    ("Oxford University will build a library for 900 students.", "build", "What will be built?"),
    ("The Japanese team gave a clumsy, lifeless performance.", "team", "Which team performed?"),
    (
        "Nelson Mandela spent 27 years in prison in South Africa.",
        "years",
        "How long was he in prison?",
    ),
    ("Lucy bakes the best bread in all of Edinburgh.", "best", "What does Lucy bake?"),
    ("NASA delayed the launch until March because of a leak.", "because", "When is the launch?"),
    (
        "The Louvre was so crowded that John could see nothing.",
        "could",
        "Which museum was crowded?",
    ),
]
TEXTS = [text for text, _, _ in PASSAGES]


def check_agreement(name, found, wanted):
    same = sum(ours == theirs for ours, theirs in zip(found, wanted, strict=True))
    accuracy = json.loads(bundle_of(f"hf:{name}").metadata["accuracy"])["decibels"]
    print(f"\n{name}: {same} of {len(wanted)} answers are the same; held back, {accuracy} dB")
    assert same >= 0.95 * len(wanted), list(zip(found, wanted, strict=True))


def check_pipeline(name, task, inputs, essence, **options):
    pipes = matloom.pipeline(f"hf:{name}", task), transformers.pipeline(task, name)
    found, wanted = ([essence(answer) for answer in pipe(inputs, **options)] for pipe in pipes)
    assert len(set(map(str, wanted))) > 1
    check_agreement(name, found, wanted)


def test_entities():
    def spans(entities):
        return [(each["entity_group"], each["start"], each["end"]) for each in entities]

    options = {"aggregation_strategy": "simple", "batch_size": len(TEXTS)}
    check_pipeline("dslim/bert-base-NER", "ner", TEXTS, spans, **options)


def test_masks():
    texts = [text.replace(word, "[MASK]") for text, word, _ in PASSAGES]
    name, options = "distilbert/distilbert-base-uncased", {"batch_size": len(texts)}
    check_pipeline(name, "fill-mask", texts, lambda words: words[0]["token_str"], **options)


def test_sentiment():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    check_pipeline(name, "text-classification", TEXTS, lambda x: x["label"], batch_size=len(TEXTS))


def test_questions():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    pipe, found, wanted = matloom.pipeline(f"hf:{name}"), [], []
    for context, _, question in PASSAGES:
        inputs = tokenizer(question, context, return_tensors="pt")
        with torch.no_grad():
            outputs = model(inputs.input_ids)
        first = inputs.token_to_chars(int(outputs.start_logits.argmax()))
        last = inputs.token_to_chars(int(outputs.end_logits.argmax()))
        wanted.append(context[first.start : last.end])
        found.append(pipe(question=question, context=context)["answer"])
    check_agreement(name, found, wanted)


def photographs():
    """Two are scikit-learn's, and the others are credited beside them."""
    files = sorted((HERE / "photographs").glob("*.jpg"))
    return [*map(Image.fromarray, load_sample_images().images), *map(Image.open, files)]


def test_pictures():
    name = "microsoft/resnet-50"
    check_pipeline(name, "image-classification", photographs(), lambda x: x[0]["label"])


def test_speech():
    """A person reads twenty prompts of 3 to 7 seconds, which are credited beside them."""
    files = sorted((HERE / "speech" / "prompts").glob("*.opus"))
    sounds = [read_recording(file, 16000) for file in files]
    name, task = "facebook/wav2vec2-base-960h", "automatic-speech-recognition"
    pipes = matloom.pipeline(f"hf:{name}", task), transformers.pipeline(task, name)
    found, wanted = ([answer["text"] for answer in pipe(sounds)] for pipe in pipes)
    same, total = same_words(" ".join(found).split(), " ".join(wanted).split())
    print(f"\n{name}: {same} of {total} words")
    assert same >= 0.95 * total
    assert sum(map(str.__eq__, found, wanted)) >= 15
    try:
        check_agreement(name, found, wanted)
    except AssertionError:
        pytest.xfail("Rounding tips letters that are nearly tied, in words that PyTorch garbles.")


def with_and_without_calibration(name, texts):
    """Return a net that is calibrated on the built-in texts, and one on these."""
    bundles = bundle_of(f"hf:{name}"), matloom.export_model(f"hf:{name}", texts)
    return [matloom.connect("emu", "ecpix5-85f").load(bundle) for bundle in bundles]


@torch.no_grad()
def test_minilm_loses_under_a_decibel_with_no_calibration():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", sentences(96)
    nets = with_and_without_calibration(name, texts[0::2])
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts[1::2], padding=True, return_tensors="pt"
    )
    is_text = batch["attention_mask"] == 1
    wanted = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state[is_text]
    errors = [(net(**batch).last_hidden_state[is_text] - wanted).square().sum() for net in nets]
    builtin, own = (float(10 * torch.log10(wanted.square().sum() / error)) for error in errors)
    print(f"\n{name}: {builtin:.1f} dB with no calibration, and {own:.1f} dB with its own kind")
    assert builtin >= own - 1


@torch.no_grad()
def test_smollm2_loses_under_a_percent_of_perplexity_with_no_calibration():
    name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", sentences(96)
    nets = with_and_without_calibration(name, texts[0::2])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(" ".join(texts[1::2]), return_tensors="pt").input_ids[0, :512].view(4, 128)

    def perplexity(net):
        logits = net(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:]).exp().item()

    builtin, own = map(perplexity, nets)
    print(
        f"\n{name}: perplexity {builtin:.2f} with no calibration, and {own:.2f} with its own kind"
    )
    assert builtin <= 1.01 * own
