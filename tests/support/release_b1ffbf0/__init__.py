"""What release b1ffbf0 wrote and promised. Never edit these files to make a test pass.

- `gateway.db` is a log that the release wrote, and `expected.json` is what it then read and decided. See `make.py`.
- `config.example.yaml` is its example file.
- `say.py` and `ask.py` are the two examples of its docs/architecture.md, byte for byte.
- `extensions.py` uses the other names which that page gives for adapters and dialects.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
VIEWS = ("requests", "attempts", "messages", "events")
EXAMPLE_ENV = {
    name: f"secret-of-{name}" for name in ("ADMIN_KEY", "SUPPORT_KEY", "OPENROUTER_API_KEY", "REPLICATE_API_TOKEN")
}
ERASED_USER, ERASED_TEXT = "u-forgotten", "My locker code is zebra-7741"
# One scripted answer costs 1.6 at this price, which spends the budget.
PRICE, BUDGET = {"input": 100_000, "output": 200_000}, {"day": 1}


def configuration(box, cloud):
    """The file that the log was written under, given its two scripted upstreams."""
    return {
        "node": "release",
        "routing": {"retries": 0, "cooldown": 0},
        "keys": [
            {"name": "ops", "key": "sk-ops", "roles": ["admin"]},
            {"name": "support", "key": "sk-support", "user_header": "X-User"},
            {"name": "discreet", "key": "sk-discreet", "bodies": False},
            {"name": "spender", "key": "sk-spender", "budget": BUDGET},
            {"name": "saver", "key": "sk-saver", "budget": BUDGET},
        ],
        "upstreams": [
            box.config("box", private=True, models={"chat": "small", "embed": "vectors"}),
            cloud.config("cloud", models={name: {"name": "large", "price": dict(PRICE)} for name in ("chat", "paid")}),
        ],
    }
