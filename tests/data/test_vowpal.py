import json
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from banditsim import InputError, read_log
from banditsim.data.features import Feature


def rows(log):
    return list(zip(log.action.tolist(), (-log.reward).tolist(), log.propensity.tolist(), strict=True))


def test_cb(file):
    log = read_log(
        file("2:1.5:0.25 'tag|u:2 age:3 city=Oslo | a a\n\n| unlabelled\n1:0:0.5 3 |u city=Rome\n", "log.txt")
    )
    assert (log.is_cost, log.actions, rows(log)) == (True, (1, 2, 3), [(2, 1.5, 0.25), (1, 0, 0.5)])
    assert log.context.features == (Feature("city", ("Oslo", "Rome")), Feature("age"), Feature("a"))
    assert log.context.values.tolist() == [[0, 6, 2], [1, 0, 0]]
    assert "1 events" in log.notes[0]


@pytest.mark.parametrize("shared", ["shared |u x:2\n", ""])
def test_cb_adf_takes_the_position_as_the_action(file, shared):
    log = read_log(file(f"{shared}|a p\n0:-1:0.5 |a q\n|a r\n\n{shared}0:2:0.25 |a p\n|a q\n|a r\n", "log.dat"))
    assert (log.actions, rows(log), log.notes) == ((1, 2, 3), [(2, -1, 0.5), (1, 2, 0.25)], ())
    assert log.context.names == (["x"] if shared else [])


def test_dsjson(file):
    event = {"_label_cost": -1, "_label_probability": 0.8, "_label_Action": 2, "_labelIndex": 1, "a": [2, 1, 3]}
    event["c"] = {"user": [{"city": "Oslo", "age": 3}], "_multi": [{"x": 1}] * 3}
    log = read_log(file(f"{json.dumps(event)}\n{json.dumps(event | {'_skipLearn': True})}\n", "log.json"))
    assert (log.actions, rows(log), log.context.names) == ((1, 2, 3), [(2, -1, 0.8)], ["city", "age"])
    with pytest.raises(InputError, match=r"Line 1 .*disagree"):
        read_log(file(json.dumps(event | {"_labelIndex": 2}), "log.json"))


def test_dsjson_may_count_from_zero_and_hold_other_lines(file):
    def event(ranked, first):
        label = {"_label_cost": 1, "_label_probability": 0.5, "_labelIndex": ranked[0]}
        multi = {"_multi": [{"price": 5 + at} for at in range(3)]}
        return json.dumps(label | {"_label_Action": ranked[0] + first, "a": ranked, "p": [0.5, 0.5], "c": multi})

    for first in (0, 1):
        log = read_log(file(f'checkpoint 1\n{event([2, 1], first)}\n{{"cut\n{event([0, 2], first)}\n'))
        assert (log.action.tolist(), log.probabilities.tolist()) == ([3, 1], [[0, 0.5, 0.5], [0.5, 0, 0.5]])
        assert log.notes[0].endswith("are left out: 1, 3.")


def test_only_the_commonest_words_are_the_default_context(file):
    path = file("".join(f"1:0:0.5 | common word{at}\n" for at in range(900)), "log.vw")
    log = read_log(path)
    assert log.context.shape == (900, 500) and log.context.names[0] == "common" and "500 commonest" in log.notes[0]
    assert read_log(path, context="word899").context.values.sum() == 1


@pytest.mark.parametrize("line", ["1:0 | a", "1:x:0.5 | a", "1:0:0.5 | a:1x", "1:0:0.5 2:0:0.5 | a", "1:0:0."])
def test_a_bad_line_is_named(file, line):
    with pytest.raises(InputError, match="line 2 of"):
        read_log(file(f"1:0:0.5 | a\n{line}\n", "log.vw"))


def test_public_logs(public_data):
    log = read_log(public_data / "vw" / "rcv1_raw_cb_small.vw")
    assert_allclose(
        [np.mean(-log.reward * (log.action == action) / log.propensity) for action in (1, 2)], [0.448, 0.506]
    )
    log = read_log(public_data / "vw" / "cb_load.dat")
    assert (len(log), len(log.actions), log.action[0]) == (113, 7, 5)
    log = read_log(public_data / "vw" / "dsjson_cb.json")
    assert (len(log), log.actions, log.action[0]) == (23, (1, 2, 3, 4), 4)


def adf(events):
    """Each event is its lines, the first of them logged."""
    return "".join(
        f"shared |u x\n0:1:0.5 {lines[0]}\n" + "".join(f"{line}\n" for line in lines[1:]) + "\n" for lines in events
    )


def test_a_cb_line_that_lists_actions_bars_the_others(file):
    log = read_log(file("1 2:0.5:0.5 | a\n3:0:0.25 | a\n", "log.txt"))
    assert log.available.tolist() == [[True, True, False], [True] * 3] and log.context.names == ["a"]


@pytest.mark.parametrize(
    ("lines", "labels"),
    [
        (["|a id=boots score:{}", "|a id=hat score:{}", "|a id:scarf score:{}"], ("boots", "hat", "scarf")),
        (["'b:1 |a score:{}", "'h |a score:{}", "s|a score:{}"], ("b:1", "h", "s")),
        (
            ["|a shoe price:80", "|a shoe price:20", "|a price:20 hat"],
            ("price:80 shoe", "price:20 shoe", "hat price:20"),
        ),
    ],
)
def test_items_that_change_places_are_known_by_their_tags_or_features(file, lines, labels):
    orders = [(0, 1, 2), (1, 0), (2, 1), (0, 2)]
    log = read_log(file(adf([lines[at].format(f"0.{at}{row}") for at in order] for row, order in enumerate(orders))))
    assert (log.actions, log.action_index.tolist(), log.notes) == (labels, [0, 1, 2, 0], ())
    assert [np.flatnonzero(row).tolist() for row in log.available] == list(map(sorted, orders))
    assert log.action_features is None or "score" not in log.action_features.names


def test_items_that_never_come_back_are_positions(file):
    log = read_log(file(adf([f"|a x:0.{row}1", f"|a x:0.{row}2"] for row in range(9))))
    assert log.actions == (1, 2) and "a position in the list" in log.notes[0]


def test_dsjson_gives_probabilities_and_weights(file):
    def event(ranked, chances, **more):
        label = {
            "_label_cost": 1,
            "_label_probability": chances[0],
            "_label_Action": ranked[0],
            "_labelIndex": ranked[0] - 1,
        }
        return json.dumps(
            label | {"a": ranked, "p": chances, "c": {"_multi": [{"price": 5 + at} for at in range(3)]}} | more
        )

    log = read_log(file(event([2, 1, 3], [0.5, 0.3, 0.2]) + "\n" + event([3, 1], [0.9, 0.1], pdrop=0.75)))
    assert log.probabilities.tolist() == [[0.3, 0.5, 0.2], [0.1, 0, 0.9]] and log.available.sum() == 5
    assert (log.weight.tolist(), log.action_features.values.tolist()) == ([1, 4], [[5], [6], [7]])


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("ccb shared |u a\nccb action |a x\nccb slot 0:1:0.5 |s\n", "CCB"),
        ("slates shared 0.8 |u a\nslates action 0 |a x\nslates slot 0:0.5 |s\n", "slates"),
        ("ca 185.1:0.65:6.2e-05 | t:1\n", "continuous"),
        ('{"_label_ca": {"cost": 1, "pdf_value": 0.1, "action": 3.5}, "c": {"t": 1}}', "continuous"),
        ('{"c": {"_multi": [{"x": 1}], "_slots": [{}]}, "_outcomes": [{"_label_cost": 0}]}', "CCB"),
        ('{"_label_cost": 1, "c": {"_multi": [{"_slot_id": 0}], "_slots": [{}]}, "_outcomes": []}', "slates"),
    ],
)
def test_other_kinds_of_log_are_refused_by_name(file, text, kind):
    with pytest.raises(InputError, match=f"Vowpal Wabbit log of .*{kind}"):
        read_log(file(text, "log.txt"))


# The vowpalwabbit package hashes names, so features are compared through the inner products of all pairs of rows.


def text_features(rng):
    def number():
        return rng.choice(["2", "-1.5", "+.25", "3e-1", "0", "4.", "1E1"])

    def word(weighted):
        name = rng.choice(["a", "b", "é", "7x", "#c", "it's"])
        words = [
            name,
            f"{name}:{number()}",
            f":{number()}",
            f"k=v:{number()}",
            f"kind:q:{number()}",
            f"{name}:NaN",
        ]
        words.append(f"city:{rng.choice(['Oslo', 'Rome', '-x', ' Oslo'])}")
        return rng.choice(words if weighted else [*words, f"plan={rng.choice('xy')}", "=", "mixed:high", "mixed:2"])

    sections, weighted = [], False
    for _ in range(rng.randint(1, 3)):
        space = rng.choice(["", "", "u", "user", "v:2", "w:-0.5"])
        weighted |= ":" in space  # we read plan=x as a category, whatever the weight of its namespace
        sections.append(
            f"|{space}" + "".join(rng.choice([" ", "  ", "\t"]) + word(weighted) for _ in range(rng.randint(0, 5)))
        )
    return rng.choice([" ", " ", ""]).join(sections)


def json_features(rng, depth=0):
    choices = {
        "n": lambda: rng.choice([2, -0.5, 0, 1e3]),
        "s": lambda: rng.choice(["Oslo", "New York", "3"]),
        "either": lambda: rng.choice(["high", 2, True, False, None]),
        "_text": lambda: rng.choice(["p q", "q q r"]),
        "_ignored": lambda: rng.choice([3, {"k": 1}]),
        "vector": lambda: [rng.choice([0, 1, 2.5]) for _ in range(rng.randint(0, 3))],
    }
    if depth < 2:
        choices["u"] = choices["w"] = lambda: json_features(rng, depth + 1)
        choices["list"] = lambda: [json_features(rng, depth + 1) for _ in range(rng.randint(1, 2))]
    return {key: choices[key]() for key in rng.sample(list(choices), rng.randint(1, 4))}


def outcome(rng):
    return rng.choice([0, -1, 2.5, 1e-2]), rng.choice([0.5, 0.125, 1])


def cb_events(rng):
    for _ in range(40):
        listed = rng.sample(range(1, 5), rng.choice([1, 1, 2, 3]))
        words = [
            f"{listed[0]}:{':'.join(map(str, outcome(rng)))}",
            *(f"{at}{rng.choice(['', ':2'])}" for at in listed[1:]),
        ]
        words = rng.sample(words, len(words)) if rng.random() < 0.9 else []
        yield [" ".join(words) + rng.choice([" ", " ", " 'tag ", " t:a:g", " 'a:b ", " 3", "  "]) + text_features(rng)]


def offers(rng, count):
    for _ in range(40):
        offer = rng.sample(range(count), rng.randint(1, 4))
        yield offer, rng.randrange(len(offer)) if rng.random() < 0.9 else None


def adf_events(rng):
    items = [f"{text_features(rng)} |i {rng.choice(['id:', 'id=', ''])}item{at}" for at in range(6)]
    has_shared = rng.random() < 0.5
    for offer, logged in offers(rng, 6):
        label = f"{rng.choice(['0', '2', 'boots'])}:{':'.join(map(str, outcome(rng)))} "
        lines = [label * (at == logged) + items[item] for at, item in enumerate(offer)]
        yield [f"shared {text_features(rng)}"] * has_shared + lines


def json_events(rng, *, dsjson):
    items = [json_features(rng) | {"i": {"id": f"item{at}"}} for at in range(6)]
    for offer, logged in offers(rng, 6):
        multi, (cost, probability), label = [dict(items[item]) for item in offer], outcome(rng), {}
        if logged is not None and (dsjson or rng.random() < 0.4):
            label = {
                "_label_cost": cost,
                "_label_probability": probability,
                "_label_Action": logged + 1,
                "_labelIndex": logged,
            }
        elif logged is not None:
            spellings = [f"0:{cost}:{probability}", {"Action": 1, "Cost": cost, "Probability": probability}]
            multi[logged]["_label"] = rng.choice(spellings)
        context = json_features(rng) | {"_multi": multi}
        ranking = {
            "EventId": f"e{rng.random()}",
            "a": list(range(1, len(offer) + 1)),
            "c": context,
            "p": [1 / len(offer)] * len(offer),
        }
        yield [json.dumps(label | (ranking if dsjson else context))]


def json_cb_events(rng):
    for _ in range(40):
        action, (cost, probability) = rng.randint(1, 4), outcome(rng)
        spellings = [f"{action}:{cost}:{probability}", {"Action": action, "Cost": cost, "Probability": probability}]
        yield [json.dumps({"_label": rng.choice(spellings)} | json_features(rng))]


def their_products(examples):
    vectors = [Counter() for _ in examples]
    for vector, example in zip(vectors, examples, strict=True):
        for index, value in () if example is None else example.iter_features():
            vector[index] += value
    return np.array([[sum(a[index] * b[index] for index in a) for a in vectors] for b in vectors])


def our_products(context):
    products = np.zeros((len(context), len(context)))
    for feature, column in zip(context.features, context.values.T, strict=True):
        products += np.outer(column, column) if feature.categories is None else np.equal.outer(column, column)
    return products


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("generate", "options"),
    [
        (cb_events, "--cb 4 --cb_force_legacy"),
        (adf_events, "--cb_explore_adf"),
        (json_cb_events, "--cb_explore_adf --json"),
        (partial(json_events, dsjson=False), "--cb_explore_adf --json"),
        (partial(json_events, dsjson=True), "--cb_explore_adf --dsjson"),
    ],
)
def test_generated_logs_are_read_as_the_package_reads_them(file, generate, options, seed):
    vw = pytest.importorskip("vowpalwabbit")
    events = ["\n".join(lines) for lines in generate(random.Random(seed))]
    log = read_log(file(("\n\n" if generate is adf_events else "\n").join(events) + "\n", "log.txt"))
    workspace = vw.Workspace(f"{options} --quiet --noconstant --chain_hash")
    is_single, shared, row, lines = generate in (cb_events, json_cb_events), [], 0, {}
    for event in events:
        parsed = workspace.parse(event)
        examples = parsed if isinstance(parsed, list) else [parsed]
        labels = [example.get_label(vw.LabelType.CONTEXTUAL_BANDIT).costs for example in examples]
        logged = [(at, cost) for at, costs in enumerate(labels) for cost in costs if cost.probability > 0]
        if not logged:
            continue
        ((place, label),) = logged
        assert_allclose([-log.reward[row], log.propensity[row]], [label.cost, label.probability], rtol=1e-6)
        offered = set(log.actions if log.available is None else np.array(log.actions)[log.available[row]].tolist())
        has_shared = any(cost.probability == -1 for cost in labels[0])
        shared.append(examples[0] if is_single or has_shared else None)
        if is_single:
            assert log.action[row] == label.action
            assert offered == ({cost.action for cost in labels[0]} if len(labels[0]) > 1 else set(log.actions))
        else:
            keys = [tuple(sorted(example.iter_features())) for example in examples]
            assert lines.setdefault(log.action[row], (keys[place], examples[place]))[0] == keys[place]
            assert len(offered) == len(examples) - has_shared
            assert {lines[action][0] for action in offered if action in lines} <= set(keys)
        row += 1
    assert row == len(log)
    assert_allclose(our_products(log.context), their_products(shared), rtol=1e-5, atol=1e-4)
    if lines:
        taken = log.action_features.take([log.actions.index(action) for action in lines])
        assert len({key for key, _ in lines.values()}) == len(lines)
        assert_allclose(our_products(taken), their_products([line for _, line in lines.values()]), rtol=1e-5, atol=1e-4)
