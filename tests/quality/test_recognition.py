import pytest
import torch
import transformers as tf
from torch import nn

from densenas.errors import DenseNASError
from densenas.graph.running import NamedInputs, call
from densenas.quality.judge import Judge

BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 300}


def bert(kind, **config):
    return kind(tf.BertConfig(**BERT, intermediate_size=16, **config))


def texts():
    mask = (torch.arange(9) < torch.randint(3, 10, (8, 1))).long()
    return [{"input_ids": torch.randint(300, (8, 9)), "attention_mask": mask}]


def judge_of(model, batches, outputs=None):
    return Judge(lambda batch: call(model.eval(), batch), batches, outputs, model)


class MeanPooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = bert(tf.BertModel)

    def forward(self, input_ids, attention_mask):
        return self.encoder(input_ids, attention_mask).last_hidden_state.mean(1)


TRANSFORMERS = [
    ("classes", lambda: bert(tf.BertForSequenceClassification, output_hidden_states=True)),
    ("classes", lambda: bert(tf.BertForQuestionAnswering)),
    ("classes", lambda: bert(tf.BertForMaskedLM)),
    ("tags", lambda: bert(tf.BertForTokenClassification, num_labels=5)),
    ("embeddings", lambda: bert(tf.BertModel)),
    ("embeddings", MeanPooled),
    ("values", lambda: bert(tf.BertForSequenceClassification, num_labels=1)),
    ("values", lambda: bert(tf.BertForSequenceClassification, problem_type="regression")),
    ("next-token", lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**BERT))),
]


@pytest.mark.parametrize(("kind", "make"), TRANSFORMERS)
def test_the_heads_of_transformers_need_no_hint(kind, make):
    model = make()
    judge = judge_of(model, texts())
    same = judge(lambda batch: call(model, batch))
    assert (judge.measure.name, same.samples) == (kind, 8)
    assert [same.loss, same.drop, same.high, same.error] == pytest.approx([0] * 4, abs=1e-6)


@pytest.mark.parametrize(("kind", "make"), TRANSFORMERS[1:5] + TRANSFORMERS[-1:])
@pytest.mark.parametrize("form", [dict, "named", "tuple"])
def test_padding_counts_for_nothing(kind, make, form):
    model, (batch,) = make().eval(), texts()
    is_padding = batch["attention_mask"] == 0
    output = model(**batch)
    if form is not dict:
        if kind == "next-token" and form == "tuple":
            return  # its second parameter is the cache
        batch = NamedInputs.of(batch.values(), batch) if form == "named" else (*batch.values(),)

    def spoilt(where):
        results = {name: x.clone() for name, x in output.items() if isinstance(x, torch.Tensor)}
        for x in results.values():
            if x.shape[:2] == where.shape:
                x[where] += 5 * torch.randn_like(x[where])
        return judge(lambda _: results)

    judge = judge_of(model, [batch])
    found = spoilt(is_padding)
    assert [found.loss, found.drop, found.error] == pytest.approx([0] * 3, abs=1e-6)
    assert spoilt(~is_padding).loss > 0.1


def test_unclear_evidence_gives_values_and_says_so():
    model, batches = nn.Linear(4, 10), [torch.randn(32, 4)]
    unclear, named = judge_of(model, batches), judge_of(model, batches, "values")
    assert unclear.measure.name == named.measure.name == "values"
    assert "unclear" in str(unclear(model))
    assert "unclear" not in str(named(model))
    assert judge_of(model, batches, "classes").measure.name == "classes"
    assert judge_of(nn.Sequential(model, nn.Softmax(1)), batches).measure.name == "classes"
    assert judge_of(nn.Sequential(model, nn.LogSoftmax(1)), batches).measure.name == "classes"
    model.num_classes = 10
    assert judge_of(nn.Sequential(nn.ReLU(), model), batches).measure.name == "classes"


def test_an_upscaler_enlarges_its_input_and_a_decoder_does_not():
    pictures = [nn.functional.interpolate(torch.rand(4, 3, 4, 4), size=16, mode="bilinear")]
    enlarged = judge_of(nn.Upsample(scale_factor=2), pictures).measure
    assert (enlarged.name, enlarged.default_max_drop) == ("upscaling", 0.1)
    assert judge_of(nn.ConvTranspose2d(3, 3, 2, 2), pictures).measure.name == "values"


@pytest.mark.parametrize(
    ("kind", "message"),
    [("class", "Did you mean 'classes'"), ("detections", r"gives \{'output': \(2, 3\)\}")],
)
def test_a_kind_that_cannot_be_is_refused(kind, message):
    with pytest.raises(DenseNASError, match=message):
        judge_of(nn.Linear(4, 3), [torch.randn(2, 4)], kind)
