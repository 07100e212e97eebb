"""Which layers become junctions, over which sources and steps, and which are left alone."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from densenas import DenseNASError, Junction, relax
from densenas.space.relaxing.relax import skipped


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


def joined(self, x):
    return torch.cat([self.a(x), self.b(x)], 1)


def kinds(junction):
    return [type(step).__name__ for step in junction.steps]


@pytest.mark.parametrize(
    "cat",
    [
        lambda *parts: torch.cat(parts, -3),
        lambda *parts: torch.concat(list(parts), dim=1),
        lambda *parts: torch.concatenate(parts, axis=1),
        lambda *parts: torch.cat(tensors=(torch.empty(0), *parts), dim=1),
    ],
)
def test_spellings_of_concatenation(net, exactly, cat):
    relaxed = exactly(net(lambda self, x: self.out(cat(self.a(x), self.b(x)))))
    assert relaxed.out.sources == {"a": 4, "b": 2}
    assert relaxed.out.alpha.tolist() == [0, 0]


def test_nested_concatenations_slices_and_repeats_are_separate_sources(net, exactly):
    def forward(self, x):
        left, right = self.a(x).chunk(2, 1)
        inner = torch.cat([left, F.interpolate(self.b(x)[..., ::2, ::2], x.shape[2:])], 1)
        return self.first(inner), self.out(torch.cat([inner, right, x, x, left + right], 1))

    relaxed = exactly(net(forward, first=nn.Conv2d(4, 1, 1), out=nn.Conv2d(14, 1, 1)))
    assert relaxed.first.sources == {"a[0]": 2, "b": 2}
    assert relaxed.out.sources == {"a[0]": 2, "b": 2, "a[1]": 2, "x": 3, "x#2": 3, "add": 2}
    assert torch.cat not in [node.target for node in relaxed.graph.nodes]


@pytest.mark.parametrize(
    "step",
    [
        *(nn.BatchNorm2d(6), nn.InstanceNorm2d(6, affine=True), NormAct(6), nn.PReLU(6), Swish()),
        *(nn.PReLU(), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReflectionPad2d(1), nn.Identity()),
    ],
    ids=lambda step: type(step).__name__,
)
def test_channelwise_modules_become_steps(net, exactly, step):
    relaxed = exactly(net(lambda self, x: self.out(self.step(joined(self, x))), step=step))
    assert kinds(relaxed.out) == [type(step).__name__]


def test_channelwise_functions_become_steps(net, exactly):
    def forward(self, x):
        y = F.leaky_relu(joined(self, x), 0.3, inplace=True).tanh()
        y = F.avg_pool2d(F.max_pool2d(F.interpolate(y, scale_factor=2), 2), 3, 1, 1)
        return self.out(F.dropout(F.gelu(y), 0.4, self.training))

    expected = ["LeakyReLU", "Tanh", "Upsample", "MaxPool2d", "AvgPool2d", "GELU", "Dropout"]
    assert kinds(exactly(net(forward)).out) == expected


@pytest.mark.parametrize(
    ("flatten", "each"),
    [
        (lambda y: torch.flatten(y, 1), 4),
        (lambda y: y.view(y.size(0), -1), 4),
        (lambda y: y.reshape(len(y), -1), 4),
        (lambda y: y.mean((2, 3)), 1),
    ],
)
def test_flatten_before_a_linear_layer(net, exactly, flatten, each):
    def forward(self, x):
        return self.out(flatten(F.adaptive_avg_pool2d(self.norm(joined(self, x)), 2)))

    relaxed = exactly(net(forward, norm=nn.BatchNorm2d(6), out=nn.Linear(6 * each, 2)))
    assert (kinds(relaxed.out)[0], kinds(relaxed.out)[-1]) == ("BatchNorm2d", "Flatten")
    assert relaxed.out.widths == [4 * each, 2 * each]


@pytest.mark.parametrize("step", [nn.BatchNorm2d(6), nn.Dropout(inplace=True), nn.ReLU(True)])
def test_a_step_with_several_readers_is_neither_doubled_nor_lost(net, exactly, step):
    def forward(self, x):
        y = self.step(joined(self, x))
        return self.out(y), self.other(F.silu(y)), y

    relaxed = exactly(net(forward, step=step, other=nn.Conv2d(6, 1, 1)))
    assert relaxed.out.sources == relaxed.other.sources == {"a": 4, "b": 2}


def test_a_norm_that_is_called_twice_keeps_one_set_of_statistics(net, exactly):
    model = net(
        lambda self, x: self.norm(self.out(self.norm(joined(self, x)))),
        norm=nn.BatchNorm2d(6),
        out=nn.Conv2d(6, 6, 1),
    )
    relaxed, x = exactly(model), torch.randn(2, 3, 5, 5)
    relaxed(x), model(x)
    torch.testing.assert_close(relaxed.norm.running_var, model.norm.running_var)


@pytest.mark.parametrize("change", ["source", "concatenation", "view", "step"])
def test_changes_in_place_between_concatenation_and_layer(net, exactly, change):
    def forward(self, x):
        a = self.a(x)
        y = torch.cat([a, self.b(x)], 1)
        view = y[:, :3]
        if change == "source":
            a += 1
        elif change == "concatenation":
            y[:, 1] = 0
        elif change == "view":
            view.mul_(2)
        else:
            y.relu_()
        return self.out(y), a, view

    assert isinstance(exactly(net(forward)).out, Junction)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(5, 2, 3, stride=2, padding=2, padding_mode="circular"), (9,)),
        (nn.Conv3d(5, 2, 3, dilation=2, padding="same", padding_mode="reflect"), (4, 5, 6)),
        (nn.Linear(5, 2), ()),
    ],
)
def test_layers_of_other_ranks(net, assert_same, layer, shape):
    model = net(lambda self, x, y: self.out(torch.cat([x, y], 1)), out=layer)
    relaxed = relax(model, (torch.randn(1, 2, *shape), torch.randn(1, 3, *shape)))
    assert relaxed.out.sources == {"x": 2, "y": 3}
    assert_same(relaxed, model, torch.randn(4, 2, *shape), torch.randn(4, 3, *shape))


def hooked(layer):
    layer.register_forward_hook(lambda module, args, output: 2 * output)
    return layer


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("reader", "reason"),
    [
        (lambda: nn.Conv2d(6, 6, 1, groups=2), "grouped"),
        (lambda: nn.ConvTranspose2d(6, 6, 2), "transposed"),
        (lambda: nn.GroupNorm(2, 6), "GroupNorm is not channel-wise"),
        (lambda: nn.Softmax(1), "Softmax is not channel-wise"),
        (lambda: Standardised(6, 6, 1), "forward of its own"),
        (lambda: hooked(nn.Conv2d(6, 6, 1)), "hooks"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(6, 6, 1)), "computed"),
        (lambda: nn.utils.weight_norm(nn.Conv2d(6, 6, 1)), "computed"),
    ],
)
def test_what_cannot_be_exact_is_left_with_its_reason(net, assert_same, reader, reason):
    def forward(self, x):
        return self.out(joined(self, x)), self.reader(joined(self, x))

    model, x = net(forward, reader=reader()), torch.randn(2, 3, 6, 6)
    relaxed = relax(model, x)
    with torch.no_grad():
        copy.deepcopy(relaxed), model.eval()(x)  # so that the original can be copied too
    assert_same(relaxed, model, x)
    relaxed(x)
    assert list(skipped(relaxed)) == ["reader"]
    assert reason in skipped(copy.deepcopy(relaxed))["reader"]


def test_shared_weights_are_left_alone(net):
    model = net(lambda self, x: self.out(joined(self, x)) + self.out(joined(self, -x)))
    with pytest.raises(DenseNASError, match=r"nothing to search: 'out' .* shared"):
        relax(model, torch.randn(1, 3, 4, 4))
    model = net(
        lambda self, x: (self.out(joined(self, x)), self.twin(x.repeat(1, 2, 1, 1))),
        twin=nn.Conv2d(6, 5, 3),
    )
    model.twin.weight = model.out.weight
    with pytest.raises(DenseNASError, match="shared"):
        relax(model, torch.randn(1, 3, 4, 4))


def test_concatenation_along_a_spatial_axis_is_no_junction(net):
    model = net(lambda self, x: self.a(torch.cat([x, x], 2)))
    with pytest.raises(DenseNASError, match="another axis"):
        relax(model, torch.randn(1, 3, 4, 4))
