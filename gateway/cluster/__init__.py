"""What the gateways on one PostgreSQL share: limits, slots, cancellations and sign-ins."""
