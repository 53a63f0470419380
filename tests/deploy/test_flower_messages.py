"""Messages through Flower's object store, without a server."""

import os
from types import SimpleNamespace

import pytest
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore

from feduq.deploy.flower_messages import Incoming, Outgoing
from feduq.errors import Refusal


class Store:
    """The link's calls on objects, which are counted."""

    def __init__(self, outgoing):
        self.store, self.calls = InMemoryObjectStore(), 0
        missing = dict.fromkeys(name for tree in outgoing.trees for name in self.store.preregister(1, tree))
        self.receipt = SimpleNamespace(session_id="", objects_to_push=missing)

    def PushObject(self, request):
        self.calls += 1
        self.store.put(request.object_id, request.object_content)
        return SimpleNamespace(stored=True)

    def PullObject(self, request):
        self.calls += 1
        content = self.store.get(request.object_id)
        return SimpleNamespace(object_found=content is not None, object_available=bool(content), object_content=content)

    def ConfirmMessageReceived(self, request):
        self.calls += 1
        self.store.delete(request.message_object_id)


def sent(batch, room, most=10**6):
    outgoing = Outgoing(1, 1)
    for target in (2, 3):
        outgoing.add(batch, target, room)
    received = [Incoming(*message, most) for message in zip(outgoing.envelopes, outgoing.trees, strict=True)]
    return outgoing, Store(outgoing), received


# With room for the texts, the weights take one push, and for each of the two sites a pull and a confirmation.
@pytest.mark.parametrize(("room", "calls"), [(2000, 0), (100, 1 + 2 * 2)])
def test_requests_arrive_whole_and_only_what_is_not_enclosed_takes_calls(room, calls):
    batch = [[b"first", memoryview(os.urandom(1000))], [b"second"]]
    outgoing, link, received = sent(batch, room)
    assert outgoing.push(link, link.receipt)
    assert [message.pull(link) for message in received] == [batch] * 2
    assert link.calls == calls


def test_a_message_waits_for_its_objects_which_are_freed_once_all_have_them():
    outgoing, link, received = sent([[b"text", bytes(1000)]], 100)
    assert received[0].pull(link) is None
    outgoing.push(link, link.receipt)
    assert all(message.pull(link) for message in received)
    assert not len(link.store)


@pytest.mark.parametrize("room", [10**4, 0])
def test_a_message_that_is_too_large_is_refused_however_it_travels(room):
    outgoing, link, received = sent([[bytes(1000)] * 3], room, most=2500)
    outgoing.push(link, link.receipt)
    with pytest.raises(Refusal, match="larger than the 2,500"):
        received[0].pull(link)


def test_an_envelope_without_records_is_named_as_one_of_protocol_1():
    _, link, (message, _) = sent([[b"text"]], 100)
    message.envelope.ClearField("content")
    with pytest.raises(Refusal, match=r"from feduq 0.3.0 or earlier \(protocol 1\)"):
        message.pull(link)


def test_an_envelope_that_holds_no_bytes_is_refused():
    _, link, (message, _) = sent([[b"text"]], 100)
    next(item for item in message.envelope.content.items[0].config_record.items if item.key == "bytes").value.sint64 = 5
    with pytest.raises(Refusal, match="not one of feduq's"):
        message.pull(link)
