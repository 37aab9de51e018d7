import pytest

from rollyard.server.dialogues import to_dialogues
from tests.support.conversations import rollout_of
from tests.support.dialogues import assistant, call, result, system, user

OPENING = [system("rules"), user("task")]


def read(*calls):
    return to_dialogues(rollout_of([], steps=list(calls)))


def texts(*calls):
    return [[turn.message["content"] for turn in dialogue.turns] for dialogue in read(*calls)[0]]


def windowed(opening, turns, window, name=""):
    """The calls of an agent that keeps its opening and its last `window` messages."""
    history, calls = [], []
    for number in range(turns):
        history.append(user(f"{name}seen {number}"))
        reply = assistant(f"{name}did {number}")
        calls.append(call(*opening, *history[-window:], reply | {"reasoning_content": "hm"}))
        history.append(reply)
    return calls


@pytest.mark.parametrize("opening", [[], OPENING[:1], OPENING])
@pytest.mark.parametrize("window", [2, 3, 6, 99])
def test_a_sliding_window_has_each_turn_once_and_says_what_each_reply_did_not_see(opening, window):
    calls = windowed(opening, 12, window)
    [dialogue], prompts = read(*calls)
    assert len(dialogue.turns) == len(opening) + 24
    context = []
    for number, turn in enumerate(dialogue.turns):
        context = [kept for kept in context if kept not in turn.dropped]
        if turn.step is not None:
            sent = [message["content"] for message in calls[turn.step].request["messages"]]
            assert [dialogue.turns[kept].message["content"] for kept in context] == sent
            assert prompts[turn.step].context[: prompts[turn.step].length] == context
        context.append(number)


def test_two_agents_that_take_turns_each_keep_their_own_window():
    pairs = zip(windowed(OPENING, 5, 3, "a "), windowed(OPENING, 5, 3, "b "), strict=True)
    assert texts(*(each for pair in pairs for each in pair)) == [
        ["rules", "task", *(f"{name} {verb} {number}" for number in range(5) for verb in ("seen", "did"))]
        for name in "ab"
    ]


def test_a_window_of_equal_turns_loses_none():
    again = [user("go"), assistant("left")]
    assert texts(call(*again), *(call(*again * 2) for _ in range(40))) == [["go", "left"] * 41]


def test_a_message_that_replaces_dropped_ones_is_marked():
    first = [*OPENING, assistant("a"), user("long output"), assistant("b"), user("more"), assistant("c")]
    shortened = [*first[:3], user("omitted"), *first[4:], user("last"), assistant("d")]
    [dialogue], _ = read(call(*first), call(*shortened))
    new = [(turn.message["content"], turn.inserted, turn.dropped) for turn in dialogue.turns[len(first) :]]
    assert new == [("omitted", True, []), ("last", False, []), ("d", False, [3])]


@pytest.mark.parametrize("with_tools", [False, True])
def test_an_agent_that_blanks_all_but_its_last_observation_has_each_turn_once(with_tools):
    def reply(number):
        return assistant(f"did {number}", *([(str(number), "read")] if with_tools else []))

    def seen(number, text):
        return result(str(number), text) if with_tools else user(text)

    calls, older = [call(*OPENING, reply(0))], []
    for number in range(3):
        calls.append(call(*OPENING, *older, reply(number), seen(number, f"seen {number}"), reply(number + 1)))
        older += [reply(number), seen(number, "omitted")]
    [dialogue], prompts = read(*calls)
    assert [turn.step for turn in dialogue.turns if turn.message["role"] == "assistant"] == [0, 1, 2, 3]
    assert [turn.message["content"] for turn in dialogue.turns if turn.inserted] == ["omitted"] * 2
    for step, (_, context, length) in prompts.items():
        sent = [message["content"] for message in calls[step].request["messages"]]
        assert [dialogue.turns[number].message["content"] for number in context[:length]] == sent


def test_a_summary_before_the_last_tool_call_goes_on_with_the_conversation():
    reply = assistant("", ("7", "read"))
    later = call(system("rules"), user("summary"), reply, result("7", "text"), assistant("end"))
    assert texts(call(*OPENING, reply), later) == [["rules", "task", "", "summary", "text", "end"]]


PARENT = [*OPENING, assistant("plan"), user("go on"), assistant("OK")]
ASKED = [user("sum up"), assistant("done")]


@pytest.mark.parametrize(
    "later",
    [
        pytest.param([call(system("rules"), *ASKED)], id="a fresh context"),
        pytest.param([call(system("critic"), *PARENT[1:], *ASKED)], id="other instructions"),
        pytest.param([call(*OPENING, *PARENT[3:], *ASKED, tools=[{"type": "function"}])], id="other tools"),
        pytest.param([call(system("rules"), user("example"), assistant("OK"), *ASKED)], id="an equal reply by chance"),
        pytest.param([call(*PARENT[:-1], assistant("no"))], id="sampled again"),
        pytest.param(
            [call(*OPENING, *PARENT[3:], *ASKED), call(*PARENT, user("back"), assistant("end"))],
            id="the parent goes on",
        ),
    ],
)
def test_other_conversations_stay_apart(later):
    _, other = texts(call(*PARENT), *later)
    assert other[:-1] == [message["content"] for message in later[0].request["messages"]]


def test_results_find_their_calls_in_any_order_and_with_repeated_ids():
    messages = [
        assistant("", ("0", "read"), ("1", "list")),
        result("1", "list"),
        result("0", "read"),
        assistant("", ("0", "edit"), ("late", "build")),
        result("0", "edit"),
        assistant("", ("", "one"), ("", "two")),
        result("", "one"),
        result("", "two"),
        result("late", "build"),
        result("0", "none"),
    ]
    [dialogue], _ = read(call(*messages, assistant("end")))
    places = [turn.answers and (turn.answers.turn, turn.answers.call) for turn in dialogue.turns]
    assert places == [None, (0, 1), (0, 0), None, (3, 0), None, (5, 0), (5, 1), (3, 1), None, None]
