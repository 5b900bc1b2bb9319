"""The check `learning` on small loops: each bug, its fix, and the correct code that looks alike."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils.checkpoint import checkpoint

import funcgrad
from funcgrad.checks import accumulation, schedule
from funcgrad.checks.learning import CHECK, without_gradient
from funcgrad.checks.recording import Recording
from funcgrad.record.events import Backward, Received, Share, Update
from tests.checks.recorded import marked_line, outcome_of


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, loss_fn, *args):
        return loss_fn(self, *args)


def train(loss_fn, *args, prepare=None, steps=3, compiles=False):
    model = Parts()
    if prepare:
        prepare(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = torch.compile(model, backend="aot_eager") if compiles else model
    for _ in range(steps):
        optimizer.zero_grad()
        run(loss_fn, torch.randn(8, 6), torch.randint(3, (8,)), *args).backward()
        optimizer.step()


def judged(*args, **options):
    return outcome_of(CHECK, train, *args, **options)


def only_finding(outcome, function, kind, is_warning=True):
    assert [(type(f).__name__, f.is_warning) for f in outcome.findings] == [(kind, is_warning)]
    assert marked_line(function) in outcome.findings[0].where
    return outcome.findings[0]


def plain(model, x, y):
    return F.cross_entropy(model.head(model.trunk(x)), y)


# Each of these goes from the trunk to features, with a cut or with its fix.


def detach(trunk, x, bug):
    return trunk(x).detach() if bug else trunk(x)  # Here.


def detach_in_place(trunk, x, bug):
    features = trunk(x).tanh()
    return features.detach_() if bug else features  # Here.


def data(trunk, x, bug):
    features = trunk(x).data if bug else trunk(x)  # Here.
    return features.view(8, 2, 3).flatten(1).relu()


def no_grad(trunk, x, bug):
    with torch.no_grad() if bug else torch.enable_grad():  # Here.
        return trunk(x)


def decorated(trunk, x, bug):
    @torch.no_grad()  # Here.
    def encode():
        return trunk(x)

    return encode() if bug else trunk(x)


def inference_mode(trunk, x, bug):
    with torch.inference_mode(bug):  # Here.
        features = trunk(x)
    return features.clone()


def numpy(trunk, x, bug):
    features = trunk(x)
    if not bug:
        return features.tanh()
    array = np.tanh(features.detach().cpu().numpy())  # Here.
    return torch.from_numpy(array)


def as_list(trunk, x, bug):
    features = trunk(x)
    return torch.tensor(features.tolist()) if bug else features  # Here.


def new_tensor(trunk, x, bug):
    features = trunk(x)
    return torch.tensor(features, requires_grad=True) if bug else features.clone()  # Here.


def new_parameter(trunk, x, bug):
    features = trunk(x)
    return (nn.Parameter(features) if bug else features).tanh()  # Here.


def buffer(trunk, x, bug):
    features, result = torch.empty(8, 6), trunk(x)
    for i, row in enumerate(result.data if bug else result):  # Here.
        features[i] = row
    return features


def factor(trunk, x, bug):
    size = trunk(x).mean()
    return x * (size.item() if bug else size)  # Here.


def argmax(trunk, x, bug):
    scores = trunk(x)
    return F.one_hot(scores.argmax(1), 6).float() if bug else scores.softmax(1)  # Here.


def threshold(trunk, x, bug):
    return (trunk(x) > 0).float() if bug else trunk(x).sigmoid()  # Here.


def sample(trunk, x, bug):
    normal = Normal(trunk(x), 1.0)
    return normal.sample() if bug else normal.rsample()  # Here.


def reentrant(trunk, x, bug):
    return checkpoint(trunk, x, use_reentrant=bug)  # Here.


CUTS = {
    detach: "detaches",
    detach_in_place: "detaches",
    data: "detaches",
    no_grad: "switches gradients off",
    decorated: "switches gradients off",
    inference_mode: "switches gradients off",
    numpy: "NumPy",
    as_list: "Python",
    new_tensor: "detaches",
    new_parameter: "lost its graph",
    buffer: "detaches",
    factor: "Python",
    argmax: "argmax",
    threshold: "gt",
    sample: "sample()",
    reentrant: "checkpoint",
}


def through(model, x, y, cut, bug):
    return F.cross_entropy(model.head(cut(model.trunk, x, bug)), y)


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:None of the inputs")
@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_is_named_with_its_line(cut):
    finding = only_finding(judged(through, cut, True), cut, "CutOff")
    assert finding.names == ("trunk.weight", "trunk.bias")
    assert CUTS[cut] in finding.message()
    assert judged(through, cut, False).status == "passed"


# Each of these makes a loss from which nothing learns.


def rewrapped(model, x, y):
    return torch.tensor(plain(model, x, y).item(), requires_grad=True)  # Here.


def listed(model, x, y):
    losses = [plain(model, x[i : i + 1], y[i : i + 1]) for i in range(8)]
    return torch.tensor(losses, requires_grad=True).mean()  # Here.


def accuracy(model, x, y):
    guesses = model.head(model.trunk(x)).argmax(1)  # Here.
    return F.mse_loss(guesses.float(), y.float()).requires_grad_()


def variable(model, x, y):
    return torch.autograd.Variable(plain(model, x, y), requires_grad=True)  # Here.


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("loss_fn", [rewrapped, listed, accuracy, variable])
def test_nothing_trains(loss_fn):
    finding = only_finding(judged(loss_fn), loss_fn, "OptimizerGetsNothing", is_warning=False)
    assert finding.headline().startswith("nothing trains")


def test_all_weights_are_frozen():
    def loss_fn(model, x, y):
        return plain(model, x, y).requires_grad_()

    (finding,) = judged(loss_fn, prepare=lambda model: model.requires_grad_(False)).faults
    assert "requires_grad_(True)" in finding.remedy()


def gan(bug, reconstructs=False):
    generator, critic = nn.Linear(2, 6), nn.Linear(6, 1)
    of_generator, of_critic = (torch.optim.SGD(m.parameters(), 0.1) for m in (generator, critic))
    for _ in range(3):
        fake, real = generator(torch.randn(8, 2)), torch.randn(8, 6)
        of_critic.zero_grad()
        (critic(fake.detach()).mean() - critic(real).mean()).backward()
        of_critic.step()
        of_generator.zero_grad()
        loss = -critic(fake.detach() if bug else fake).mean()  # Here.
        (loss + F.l1_loss(fake, real) if reconstructs else loss).backward()
        of_generator.step()


def test_an_optimizer_whose_pass_gives_it_nothing():
    only_finding(outcome_of(CHECK, gan, True), gan, "OptimizerGetsNothing", is_warning=False)
    assert outcome_of(CHECK, gan, False).status == "passed"


def test_the_other_optimizer_is_right_to_clear_that_pass():
    check = replace(accumulation.CHECK, measurement=CHECK.measurement)
    assert not outcome_of(check, gan, True).findings


def test_schedule_tells_the_rate_of_each_optimizer():
    outcome = outcome_of(replace(schedule.CHECK, measurement=CHECK.measurement), soft_actor, False)
    assert outcome.detail.endswith("is 0.1; another in steps 1 to 3 is 0.2")


def test_a_term_that_only_reaches_the_other_optimizers_weights():
    only_finding(outcome_of(CHECK, gan, True, True), gan, "TermIsConstant")
    assert outcome_of(CHECK, gan, False, True).status == "passed"


def soft_actor(bug):
    actor, critic = nn.Linear(6, 2), nn.Linear(2, 1)
    of_actor, of_critic = map(
        torch.optim.SGD, (actor.parameters(), critic.parameters()), (0.2, 0.1)
    )
    for _ in range(3):
        of_critic.zero_grad()
        critic(torch.randn(8, 2)).square().mean().backward()
        of_critic.step()
        policy = Normal(actor(torch.randn(8, 6)), 1.0)
        action = policy.sample() if bug else policy.rsample()  # Here.
        of_actor.zero_grad()
        (0.2 * policy.log_prob(action).sum(1, True) - critic(action)).mean().backward()
        of_actor.step()


def test_an_action_that_is_sampled_for_a_critic():
    only_finding(outcome_of(CHECK, soft_actor, True), soft_actor, "TermIsConstant")
    assert outcome_of(CHECK, soft_actor, False).status == "passed"


# Each of these is a term that is added to the loss.


def penalty(model, x, bug):
    x = x.clone().requires_grad_()
    result = model.trunk(x).tanh().sum()
    (slope,) = torch.autograd.grad(result, x, create_graph=not bug)  # Here.
    return slope.square().mean()


def decay_of_data(model, x, bug):
    return sum((w.data if bug else w).square().sum() for w in model.parameters())  # Here.


def item(model, x, bug):
    term = model.trunk(x).square().mean()
    return term.item() if bug else term  # Here.


def detached_term(model, x, bug):
    term = model.trunk(x).abs().mean()
    return term.detach() if bug else term  # Here.


def term_in_numpy(model, x, bug):
    term = model.trunk(x).abs()
    return float(term.detach().numpy().mean()) if bug else term.mean()  # Here.


def hard_dice(model, x, bug):
    scores = model.trunk(x)
    mask = (scores > 0).float() if bug else scores.sigmoid()  # Here.
    return 1 - (mask * x.abs()).sum() / (mask.sum() + 1)


def perceptual(model, x, bug):
    features = model.trunk(x)
    with torch.set_grad_enabled(not bug):  # Here.
        made, real = features.tanh(), x.tanh()
    return F.l1_loss(made, real)


def collected(model, x, bug):
    terms = [layer(x).abs().mean() for layer in model.children()]
    return (torch.tensor(terms) if bug else torch.stack(terms)).sum()  # Here.


def with_term(model, x, y, term, bug):
    return plain(model, x, y) + 0.1 * term(model, x, bug)


@pytest.mark.parametrize(
    "term",
    [penalty, decay_of_data, item, detached_term, term_in_numpy, hard_dice, perceptual, collected],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_constant_term(term):
    only_finding(judged(with_term, term, True), term, "TermIsConstant")
    assert judged(with_term, term, False).status == "passed"


def per_sample(model, x, y):
    scores = model.head(model.trunk(x))
    sizes = scores.detach().square().sum(1)  # Here.
    return (F.cross_entropy(scores, y, reduction="none") + 0.1 * sizes).mean()


def equation(model, x, y, how):
    x.requires_grad_()
    value = model.head(model.trunk(x).tanh())[:, :1]
    keeps = how == "with its graph"
    (slope,) = torch.autograd.grad(value.sum(), x, retain_graph=True, create_graph=keeps)  # Here.
    if how == "alone":
        return (slope - x.cos()).square().mean() + value.square().mean()
    if how == "adversarial":
        return plain(model, x + 0.1 * slope.sign(), y)
    return ((slope.detach() if how == "on purpose" else slope) + value).square().mean()


def two_views(model, x, y):
    one, other = (2 - 2 * (model.trunk(view) * x).sum(1) for view in (x, x.flip(1)))
    return (one + other.detach()).mean()  # Here.


def detached_critic(model, x, y):
    action = model.trunk(x)
    value = model.head(action)[:, 0].detach()  # Here.
    return (action.square().sum(1) - value).mean()


@pytest.mark.parametrize("loss_fn", [two_views, per_sample])
def test_a_constant_term_for_each_sample(loss_fn):
    only_finding(judged(loss_fn), loss_fn, "TermIsConstant")


def test_a_critics_value_that_is_detached():
    outcome = judged(detached_critic, prepare=lambda model: model.head.eval())
    only_finding(outcome, detached_critic, "TermIsConstant")


@pytest.mark.parametrize("places", [(0, 1), (1, 0)])
def test_a_constant_among_terms_that_are_written_into_a_vector(places):
    def loss_fn(model, x, y, bug):
        terms, vector = [plain(model, x, y), detached_term(model, x, bug)], torch.zeros(3)
        for place in places:
            vector[place] = terms[place]
            vector[place] *= 0.5
        return (8 * vector).sum()

    only_finding(judged(loss_fn, True), detached_term, "TermIsConstant")
    assert judged(loss_fn, False).status == "passed"


def test_a_constant_term_with_the_divisor_of_another():
    def loss_fn(model, x, y):
        count = model.trunk(x).detach().sigmoid().sum()
        return plain(model, x, y) / count + detached_term(model, x, True) / count

    only_finding(judged(loss_fn), detached_term, "TermIsConstant")


def test_a_differential_equation():
    only_finding(judged(equation, "alone"), equation, "TermIsConstant")
    only_finding(judged(equation, "in a sum"), equation, "DerivativeIsConstant")
    for how in ("with its graph", "on purpose", "adversarial"):
        assert judged(equation, how).status == "passed"


def test_a_branch_under_no_grad_is_no_teacher():
    def loss_fn(model, x, y):
        return F.cross_entropy(model.head(x) + no_grad(model.trunk, x, True)[:, :3], y)

    only_finding(judged(loss_fn), no_grad, "CutOff")


# Zeros for good.


def rounded(model, x, y):
    return F.cross_entropy(model.head(model.trunk(x).round()), y)  # Here.


def drawn(model, x, y):
    return F.cross_entropy(model.head(torch.normal(model.trunk(x), 1.0)), y)  # Here.


def low_rank(model, x, y):
    return F.cross_entropy(x[:, :3] + x @ model.trunk.weight @ model.head.weight.T, y)  # Here.


def dead(model, x, y):
    return F.cross_entropy(model.head((model.trunk(x) - 100).relu()), y)  # Here.


def dead_output(model, x, y):
    return F.l1_loss((model.head(model.trunk(x)) - 100).relu(), torch.ones(8, 3))  # Here.


def one_class(model, x, y):
    return F.cross_entropy(model.head(model.trunk(x))[:, :1], 0 * y)  # Here.


def zeroed(*names):
    def prepare(model):
        for name in names:
            for weight in getattr(model, name).parameters():
                nn.init.zeros_(weight)

    return prepare


@pytest.mark.parametrize(
    ("loss_fn", "zeros", "is_warning"),
    [
        (rounded, (), True),
        (drawn, (), True),
        (dead, (), True),
        (low_rank, ("trunk", "head"), False),
        (dead_output, (), False),
        (one_class, (), False),
    ],
)
@pytest.mark.parametrize("steps", [3, 1])
def test_zeros_that_cannot_grow(loss_fn, zeros, is_warning, steps):
    outcome = judged(loss_fn, prepare=zeroed(*zeros), steps=steps)
    if steps == 1:
        assert outcome.status != "passed" or "zero so far" in outcome.detail
    else:
        assert "trunk.weight" in only_finding(outcome, loss_fn, "OnlyZeros", is_warning).names


def test_a_network_that_starts_from_zeros():
    def loss_fn(model, x, y):
        return F.cross_entropy(model.head(model.trunk(x).relu()), y)  # Here.

    only_finding(judged(loss_fn, prepare=zeroed("trunk", "head")), loss_fn, "OnlyZeros")


def gated(model, x, y):
    return F.cross_entropy(x[:, :3] + model.head.bias.tanh() * model.trunk(x)[:, :3], y)


def scaled(model, x, y):
    return F.cross_entropy(model.head(torch.ops.aten.mul.Scalar(model.trunk(x), 2.0)), y)


def warming_up(model, x, y):
    return F.cross_entropy(model.head(x), y) + 0.0 * model.trunk(x).square().mean()


def margin_is_met(model, x, y):
    return F.cross_entropy(model.head(x), y) + (model.trunk(x).abs().mean() - 100).relu()


@pytest.mark.parametrize("loss_fn", [plain, low_rank, gated, scaled, warming_up, margin_is_met])
@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_zeros_that_will_grow(loss_fn, rate):
    """With a warm-up, the rate is 0 at first."""

    def loop():
        model = Parts()
        zeroed("head")(model)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for _ in range(3):
            optimizer.zero_grad()
            model(loss_fn, torch.randn(8, 6), torch.randint(3, (8,))).backward()
            optimizer.step()

    assert outcome_of(CHECK, loop).status == "passed"


# Correct code.


def unused(model, x, y):
    """As an expert without a token, or a layer that is dropped."""
    return F.cross_entropy(model.head(x), y)


def only_logged(model, x, y):
    model.trunk(x).mean().item()
    return unused(model, x, y)


def stop_gradient(model, x, y):
    one, other = model.trunk(x), model.trunk(x.flip(1))
    return -F.cosine_similarity(model.head(one), other.detach()[:, :3]).mean()


def straight_through(model, x, y):
    features = model.trunk(x)
    return F.cross_entropy(model.head(features + (features.round() - features).detach()), y)


def reinforce(model, x, y):
    policy = Categorical(logits=model.head(x))
    action, value = policy.sample(), model.trunk(x)[:, 0]
    reward = (action == y).float()
    return -(policy.log_prob(action) * (reward - value.detach())).mean() + F.mse_loss(value, reward)


def normalised(model, x, y):
    loss = plain(model, x, y)
    return loss / loss.detach() + loss / loss.item()


def value_apart(model, x, y):
    loss, extra = plain(model, x, y), model.trunk(x).square().mean()
    return loss + extra - extra.detach()


def log_sum_exp(model, x, y):
    scores = model.head(model.trunk(x))
    most = scores.max().detach()
    return (scores - most).exp().sum().log() + most


def log_sum_exp_of_rows(model, x, y):
    scores = model.head(model.trunk(x))
    most = scores.detach().amax(1, keepdim=True)
    return ((scores - most).exp().log1p().sum(1, True) + most).mean()


def hard_gates(model, x, y):
    gates = model.trunk(x).sigmoid().mean(1)
    return plain(model, x, y) + (gates + (gates.round() - gates).detach()).mean()


def baseline(model, x, y):
    return -(model.head(model.trunk(x)).sum(1) - model.trunk(x).sum(1).detach()).mean()


def probe(model, x, y):
    features = model.trunk(x)
    return features.square().mean() + F.cross_entropy(model.head(features.detach()), y)


def cleared(model, x, y):
    return unused(model, x, y) + model.trunk(x).detach().zero_().sum()


def typed_constant(model, x, y):
    loss = plain(model, x, y)
    loss.item()
    return loss + 0.5 * np.log(2 * np.pi) + torch.tensor(0.0)


def pseudo_labels(model, x, y):
    return F.cross_entropy(model.head(x), model.trunk(x)[:, :3].argmax(1))


def teacher(model, x, y):
    with torch.no_grad():
        target = model.trunk(x)[:, :3].softmax(1)
    return F.kl_div(model.head(x).log_softmax(1), target, reduction="batchmean")


def teacher_by_cosine(model, x, y):
    with torch.no_grad():
        target = model.trunk(x)[:, :3]
    return -F.cosine_similarity(model.head(x), target).mean()


def target_network(model, x, y):
    target = y + 0.9 * model.trunk(x).max(1).values.detach()
    return F.smooth_l1_loss(model.head(x).gather(1, y[:, None])[:, 0], target)


def one_transition(model, x, y):
    value, later = model.head(model.trunk(x[:2]))[:, 0]
    error = 1 + 0.9 * later.detach() - value
    return error * error


def logged_with_numpy(model, x, y):
    loss = plain(model, x, y)
    loss.numpy(force=True)
    return loss + np.log(2 * np.pi)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def function(model, x, y):
    return F.cross_entropy(model.head(Doubled.apply(model.trunk(x))), y)


@pytest.mark.parametrize(
    "loss_fn",
    [
        *(unused, only_logged, stop_gradient, straight_through, reinforce, normalised, value_apart),
        *(
            log_sum_exp,
            cleared,
            typed_constant,
            pseudo_labels,
            teacher,
            teacher_by_cosine,
            target_network,
        ),
        *(one_transition, logged_with_numpy, function),
        *(log_sum_exp_of_rows, hard_gates, baseline, probe),
    ],
)
def test_correct_code(loss_fn):
    outcome = judged(loss_fn)
    assert outcome.status == "passed", outcome


@pytest.mark.parametrize(
    "prepare", [lambda model: model.trunk.requires_grad_(False), lambda model: model.trunk.eval()]
)
def test_a_frozen_base_in_the_optimizer(prepare):
    assert judged(through, no_grad, True, prepare=prepare).status == "passed"


def test_a_teacher_that_follows_its_student():
    def loop():
        student, head = nn.Linear(6, 6), nn.Linear(6, 6)
        model = nn.ModuleList([student, head, slow := copy.deepcopy(student)])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            x = torch.randn(8, 6)
            optimizer.zero_grad()
            F.mse_loss(head(slow(x).detach()), student(x)).backward()
            optimizer.step()
            slow.weight.data.lerp_(student.weight.data, 0.1)

    assert outcome_of(CHECK, loop).status == "passed"


def test_a_teachers_update_is_not_blamed_for_a_cut_in_the_student():
    def loop():
        model = Parts()
        slow = copy.deepcopy(model.trunk).requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            slow.weight.data = slow.weight.data.lerp(model.trunk.weight.data, 0.1)
            x = torch.randn(8, 6)
            optimizer.zero_grad()
            (model.head(model.trunk(x).detach()) * slow(x)[:, :3]).mean().backward()  # Here.
            optimizer.step()

    only_finding(outcome_of(CHECK, loop), loop, "CutOff")


def test_an_optimizer_for_a_later_phase():
    def loop():
        model = Parts()
        optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in model.children()]
        for _ in range(3):
            model.zero_grad()
            model(unused, torch.randn(8, 6), torch.randint(3, (8,))).backward()
            for optimizer in optimizers:
                optimizer.step()

    assert outcome_of(CHECK, loop).status == "passed"


def test_optimizers_inside_backward():
    def loop():
        model = Parts()
        optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}

        def step(weight):
            optimizers[weight].step()
            optimizers[weight].zero_grad()

        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(step)
        for _ in range(3):
            model(plain, torch.randn(8, 6), torch.randint(3, (8,))).backward()

    assert outcome_of(CHECK, loop).status == "passed"


def test_a_step_that_the_scaler_skips():
    def loop():
        model, scaler = Parts(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for factor in (torch.inf, 1, 1, 1):
            optimizer.zero_grad()
            loss = model(plain, torch.randn(8, 6), torch.randint(3, (8,)))
            scaler.scale(loss * factor).backward()
            scaler.step(optimizer)
            scaler.update()

    assert outcome_of(CHECK, loop).status == "passed"


def test_weights_that_no_optimizer_holds_are_left_to_accumulation():
    def loop():
        model, optimizer = Parts(), torch.optim.SGD(Parts().parameters(), 0.1)
        for _ in range(3):
            model(plain, torch.randn(8, 6), torch.randint(3, (8,))).backward()
            optimizer.step()

    assert outcome_of(CHECK, loop).status == "skipped"


def test_a_loss_that_is_made_anew():
    def loss_fn(model, x, y):
        return torch.zeros((), requires_grad=True)

    (finding,) = judged(loss_fn).faults
    assert (finding.cut, "grad_fn" in finding.remedy()) == (None, True)


def test_a_cut_that_begins_late_is_left_out():
    steps = iter(range(6))
    outcome = judged(lambda model, x, y: through(model, x, y, detach, next(steps) > 0), steps=6)
    assert "try --step 4" in outcome.detail


def test_a_cut_is_left_out_if_the_weights_are_updated_by_hand():
    def loop():
        model = Parts()
        for _ in range(3):
            model.zero_grad()
            model(through, torch.randn(8, 6), torch.randint(3, (8,)), detach, True).backward()
            for weight in model.head.parameters():
                weight.data.sub_(weight.grad)

    assert "no optimizer tells" in outcome_of(CHECK, loop).detail


def test_zeros_without_a_cause_do_not_pass():
    outcome = judged(lambda model, x, y: 0 * plain(model, x, y))
    assert outcome.detail == "all gradients are zero in steps 1 to 3"


def test_sparse_gradients():
    def loop():
        model = nn.EmbeddingBag(9, 3, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.zero_grad()
        model(torch.randint(9, (8, 4))).square().mean().backward()
        optimizer.step()

    assert outcome_of(CHECK, loop).status == "passed"


def test_the_rule_for_the_watch_needs_only_the_recorders_events():
    def steps(reached, received):
        for n in (1, 2):
            yield Backward(n, frozenset([reached]), passing=frozenset(["loss"]))
            groups = (Received(("w",), (Share(n),)),) * received
            yield Update(n, groups, without_gradient=("w",) * (not received))

    (finding,) = without_gradient(Recording(list(steps("loss", False))))
    assert (finding.is_everything, finding.steps) == (True, (1, 2))
    assert not list(without_gradient(Recording(list(steps("w", True)))))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.slow_after(1)
def test_in_an_audit(compiles):
    report = funcgrad.audit(partial(train, through, detach, True, compiles=compiles))
    assert [warning.code for warning in report.warnings] == ["missing_gradient"]
    assert marked_line(detach) in report.warnings[0].where


def test_the_detach_of_a_hidden_state_between_steps_is_not_blamed():
    def carried(model, x, y, states):
        hidden = model.trunk(x + states[-1].detach())
        states.append(hidden)
        return F.cross_entropy(model.head(hidden.detach()), y)  # Here.

    only_finding(judged(carried, [torch.zeros(8, 6)]), carried, "CutOff")
