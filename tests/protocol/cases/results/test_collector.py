import gc
import weakref


class Node:
    pass


HOLDER = [Node()]


def test_searches_find_what_was_made_on_import():
    assert any(it is HOLDER for it in gc.get_referrers(HOLDER[0]))
    assert sum(type(it) is Node for it in gc.get_objects()) == 1


def test_a_cycle_is_still_collected_after_a_search():
    node = Node()
    node.itself, alive = node, weakref.ref(node)
    assert len([it for it in gc.get_referrers(node) if type(it) in (list, tuple)]) == 0
    del node
    gc.collect()
    assert alive() is None
