from hypothesis import given
from hypothesis import strategies as st

from flannel.model.senders import Senders

NOTES = st.tuples(st.sampled_from("abc"), st.sets(st.sampled_from([b"1", b"2", b"3"])))


@given(st.lists(st.lists(NOTES, max_size=4), max_size=6))
def test_an_address_stays_while_any_node_has_it_and_no_change_goes_unreported(rounds):
    senders, by_node, before = Senders(), {}, set()
    for notes in rounds:
        for node, addresses in notes:
            senders.note(node, addresses)
            by_node[node] = addresses
        now = set().union(*by_node.values())
        assert senders.addresses == now
        assert now ^ before <= senders.take_changed()
        before = now
