"""A small bank: accounts, transfers, and listeners that hear of each change."""


class BankError(Exception):
    """The bank refuses."""


class InsufficientFunds(BankError):
    def __init__(self, shortfall):
        super().__init__(f"short by {shortfall}")
        self.shortfall = shortfall


class Account:
    def __init__(self, owner, balance=0):
        self.owner = owner
        self._balance = balance
        self._history = []
        self._listeners = []

    @property
    def balance(self):
        return self._balance

    def subscribe(self, listener):
        self._listeners.append(listener)

    def deposit(self, amount):
        if amount <= 0:
            raise ValueError("the amount must be positive")
        self._change(amount)

    def withdraw(self, amount):
        if amount > self._balance:
            raise InsufficientFunds(amount - self._balance)
        self._change(-amount)

    def _change(self, amount):
        self._balance += amount
        self._history.append(amount)
        for listener in self._listeners:
            listener(self, amount)

    def __iter__(self):
        return iter(self._history)


def transfer(source, target, amount):
    source.withdraw(amount)
    target.deposit(amount)


def compound(balance, rate, years):
    return balance * (1 + rate) ** years


def rank(accounts, key):
    """Sort the list in place, highest key first."""
    accounts.sort(key=key, reverse=True)
