"""Made-up values for the guards to find. They are put together here so that no scanner takes them for a leak."""

FILLER = "a1B2c3D4e5" * 12
AWS_KEY = "AKIA" + "Q3EXAMPLE7ZZZZZZ"
CARD = "4111" + "1111" * 3
IBAN = "DE89" + "370400440532013000"
EMAIL = "ada" + "@example.org"
