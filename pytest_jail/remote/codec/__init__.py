"""How values cross: the plain types, the format of messages, and containers that both sides hold."""
