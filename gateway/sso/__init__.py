"""Single sign-on with OpenID Connect: signing in to the dashboard, and the provider's tokens as API keys."""
