import pytest
from bank import Account, InsufficientFunds, compound, transfer

pytestmark = pytest.mark.grade(points=2, hidden=True)


def test_a_refused_transfer_changes_nothing():
    source, target = Account("Cy", 7351), Account("Di")
    with pytest.raises(InsufficientFunds):
        transfer(source, target, 7352)
    assert (source.balance, target.balance) == (7351, 0)


def test_history():
    source, target = Account("Cy", 7351), Account("Di")
    transfer(source, target, 7351)
    source.deposit(3)
    assert list(source) == [-7351, 3]


def test_compound_interest_over_a_long_time():
    assert compound(7351, 0.02, 40) == pytest.approx(16231.2996)
