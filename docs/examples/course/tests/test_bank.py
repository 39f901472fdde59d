import pytest
from bank import Account, BankError, InsufficientFunds, compound, rank


@pytest.fixture
def account():
    return Account("Ada", 100)


def test_a_new_account_is_empty():
    assert Account("Ada").balance == 0


def test_deposit(account):
    account.deposit(50)
    assert account.balance == 150


def test_a_deposit_must_be_positive(account):
    with pytest.raises(ValueError, match="positive"):
        account.deposit(0)


@pytest.mark.grade(points=2)
def test_overdraft(account):
    with pytest.raises(InsufficientFunds) as caught:
        account.withdraw(130)
    assert isinstance(caught.value, BankError)
    assert caught.value.shortfall == 30


@pytest.mark.grade(points=2)
def test_listeners_hear_of_changes(account):
    heard = []
    account.subscribe(lambda source, amount: heard.append((source.owner, amount)))
    account.withdraw(40)
    assert heard == [("Ada", -40)]


def test_rank_sorts_in_place(account):
    accounts = [Account("Bo", 5), account]
    rank(accounts, key=lambda it: it.balance)
    assert [it.owner for it in accounts] == ["Ada", "Bo"]


def test_compound_interest():
    assert abs(compound(100, 0.1, 2) - 121) < 1e-6
