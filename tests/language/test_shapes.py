import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshtrain as mt

names = st.text("abcxyz_", min_size=1, max_size=4)


@given(
    st.dictionaries(names, st.integers(1, 99), max_size=4),
    st.sampled_from([",", ";", " ", " , ", "\n"]),
)
def test_every_spelling_gives_the_same_shape(sizes, separator):
    shape = mt.Shape(separator.join(f"{name}:{size}" for name, size in sizes.items()))
    assert shape == mt.Shape(sizes) == mt.Shape(list(sizes.items()))
    assert (shape.names, shape.sizes) == (tuple(sizes), tuple(sizes.values()))


@pytest.mark.parametrize(
    ("text", "message"),
    [("a:2,a:3", "name twice"), ("a", "write pairs"), ("a:0", "at least 1"), ("a:x", "at least 1")],
)
def test_bad_shapes_are_refused(text, message):
    with pytest.raises(mt.UserError, match=message):
        mt.Shape(text)


def test_a_dimension_is_found_by_name_or_whole():
    shape = mt.Shape("a:2,b:3")
    assert shape["b"] == shape[mt.Dimension("b", 3)] == shape[-1]
    with pytest.raises(mt.UserError, match=r"no dimension b=4 in \[a=2, b=3\]"):
        shape.axis(mt.Dimension("b", 4))
