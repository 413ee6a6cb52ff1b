from docs import write_ops


def test_the_page_of_ops_is_current():
    assert write_ops.PAGE.read_text() == write_ops.page(), "run: python docs/write_ops.py"
