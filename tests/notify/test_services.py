"""What is said of a service that refuses a message."""

import pytest
from webhook import SECRET, Hook

from jobtape._notify.services import Service, Undelivered


def test_a_refusal_is_quoted_without_the_url(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Hook() as hook, pytest.raises(Undelivered, match=r"did not take the message: .*503") as caught:
        hook.status = 503
        Service(hook.url).send("title", "body", "failed")
    assert SECRET not in str(caught.value)
