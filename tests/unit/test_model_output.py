"""What is shown of a launched server's output."""

from gateway.local.process import Process


async def test_a_password_in_an_inherited_url_is_not_shown():
    url = "postgresql://gateway:hunter2@db.example/audit"
    process = Process({"DATABASE_URL": url})
    process.pipe_data_received(1, f"Settings: DATABASE_URL={url}\n".encode())
    assert process.last_output() == "Settings: DATABASE_URL=postgresql://gateway:[redacted]@db.example/audit"
