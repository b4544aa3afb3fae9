"""Posts Keyward's questions to a Slack channel, and answers them for whoever clicks. README.md has the setup."""

import base64
import hmac
import json
import logging
import os
import sys
import time
from dataclasses import dataclass, field
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.error import HTTPError
from urllib.parse import parse_qs, quote, urlencode
from urllib.request import Request, urlopen

Json = dict[str, Any]

CLOCK_SKEW = 300
PATIENCE = 10
LONGEST_REQUEST = 1 << 20
# Slack takes 3,000 characters in a section, and refuses a message whose blocks near 13,000 in all.
LONGEST_DETAIL = 2900
LONGEST_FACT = 500
CUT = "… [cut]"

log = logging.getLogger("slack_relay")


@dataclass(frozen=True)
class Settings:
    keyward_url: str
    relay_token: str = field(repr=False)
    webhook_key: bytes = field(repr=False)
    owners: frozenset[str]
    slack_url: str
    bot_token: str = field(repr=False)
    signing_secret: bytes = field(repr=False)
    channel: str

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(
            keyward_url=required("KEYWARD_URL").rstrip("/"),
            relay_token=required("KEYWARD_TOKEN"),
            webhook_key=base64.b64decode(required("KEYWARD_WEBHOOK_KEY").removeprefix("whsec_"), validate=True),
            owners=frozenset(required("RELAY_OWNERS").lower().replace(",", " ").split()),
            slack_url=os.environ.get("SLACK_API_URL", "https://slack.com/api").rstrip("/"),
            bot_token=required("SLACK_BOT_TOKEN"),
            signing_secret=required("SLACK_SIGNING_SECRET").encode(),
            channel=required("SLACK_CHANNEL"),
        )


class Refused(Exception):
    """A click decided nothing. The message is for the person who clicked."""


class SlackError(OSError):
    """Slack answered `ok: false`."""


def required(variable: str) -> str:
    return os.environ.get(variable) or sys.exit(f"{variable} is not set")


def is_recent(timestamp: str) -> bool:
    return timestamp.isdecimal() and len(timestamp) < 12 and abs(time.time() - int(timestamp)) <= CLOCK_SKEW


def is_from_keyward(key: bytes, headers: Message, body: bytes) -> bool:
    timestamp = headers.get("webhook-timestamp", "")
    signed = f"{headers.get('webhook-id', '')}.{timestamp}.".encode() + body
    expected = b"v1," + base64.b64encode(hmac.digest(key, signed, "sha256"))
    offered = headers.get("webhook-signature", "").encode().split()
    return is_recent(timestamp) and any(hmac.compare_digest(expected, signature) for signature in offered)


def is_from_slack(secret: bytes, headers: Message, body: bytes) -> bool:
    timestamp = headers.get("x-slack-request-timestamp", "")
    expected = "v0=" + hmac.digest(secret, f"v0:{timestamp}:".encode() + body, "sha256").hex()
    offered = headers.get("x-slack-signature", "")
    return is_recent(timestamp) and hmac.compare_digest(expected.encode(), offered.encode())


def plain(text: str, limit: int = LONGEST_FACT) -> Json:
    """Text in which Slack finds no markup or mention. Its length is counted in UTF-16, the stricter measure."""
    units = text.encode("utf-16-le")
    if len(units) > 2 * limit:
        text = units[: 2 * (limit - len(CUT))].decode("utf-16-le", "ignore") + CUT
    return {"type": "plain_text", "text": text, "emoji": False}


def section(text: str, limit: int = LONGEST_FACT) -> Json:
    return {"type": "section", "text": plain(text, limit)}


def card(question: Json) -> list[Json]:
    """Each piece of the agent's text has a block of its own, so that a long one cannot push another out of sight."""
    headers = "\n".join(f"{name}: {value}" for name, value in question["headers"])
    buttons = [
        {"type": "button", "action_id": decision, "text": plain(label), "style": style, "value": question["id"]}
        for decision, label, style in [("allow", "Approve", "primary"), ("deny", "Deny", "danger")]
    ]
    blocks = [
        section(f"{question['agent']} asks to use {question['subject'] or 'no credential'} ({question['id']})"),
        section(f"Conversation: {question['conversationId'] or 'none'}"),
        section(f"Request: {question['method']} {question['url']}", LONGEST_DETAIL),
        section(f"Why: {question['why']}"),
        section(f"Headers:\n{headers}", LONGEST_DETAIL),
        section(f"Body: {question['summary'] or 'none'}", LONGEST_DETAIL),
        section(f"For: {', '.join(question['approvers']) or 'an owner'}"),
    ]
    if "gate" in question["reasons"] and question["longerYesCovers"]:
        blocks.append(section("Approving releases the gate for the rest of this conversation."))
    return [*blocks, {"type": "actions", "elements": buttons}]


def fetch(url: str, token: str, body: Json | None = None) -> Json:
    request = Request(url, None if body is None else json.dumps(body).encode())
    request.add_unredirected_header("Authorization", f"Bearer {token}")
    if body is not None:
        request.add_header("Content-Type", "application/json; charset=utf-8")
    with urlopen(request, timeout=PATIENCE) as response:
        answer: Json = json.load(response)
    return answer


@dataclass(frozen=True)
class Relay:
    settings: Settings

    def announce(self, event: Json) -> None:
        if event["type"] != "approval.requested":
            return
        # Slack reads `text` as markup, so nothing of the agent's goes there.
        message = {"channel": self.settings.channel, "text": "An agent needs approval.", "blocks": card(event["data"])}
        self.slack("chat.postMessage", message | {"unfurl_links": False, "unfurl_media": False})

    def handle_click(self, click: Json) -> None:
        if click["type"] != "block_actions":
            return
        user, channel, action = click["user"]["id"], click["channel"]["id"], click["actions"][0]
        try:
            question = self.answer(action["value"], action["action_id"], self.email_of(user))
        except (Refused, OSError) as error:
            notice = {"text": "Your answer was not taken.", "blocks": [section(f"Your answer was not taken. {error}")]}
            self.slack("chat.postEphemeral", notice | {"channel": channel, "user": user})
            return
        outcome = section(f"{question['state'].capitalize()} by {question['answeredBy']}.")
        update = {"text": "A question was answered.", "blocks": [*card(question)[:-1], outcome]}
        self.slack("chat.update", update | {"channel": channel, "ts": click["message"]["ts"]})

    def email_of(self, user_id: str) -> str:
        user = self.slack(f"users.info?{urlencode({'user': user_id})}")["user"]
        email: str | None = user["profile"].get("email")
        is_outsider = user.get("deleted") or user.get("is_bot") or user.get("is_stranger")
        if not email or is_outsider or user.get("is_email_confirmed") is False:
            raise Refused("Slack does not vouch for your email address.")
        return email.lower()

    def answer(self, question_id: str, decision: str, email: str) -> Json:
        path = f"/approvals/{quote(question_id, safe='')}"
        approvers = self.keyward(path)["approvers"]
        # Keyward lets a relay refuse any question and allow one that names nobody, so this check is the relay's job.
        owners_may = not approvers or decision == "deny"
        if email not in approvers and not (owners_may and email in self.settings.owners):
            raise Refused(f"This question is for {', '.join(approvers) or 'an owner'}.")
        return self.keyward(path, {"decision": decision, "by": email})

    def keyward(self, path: str, body: Json | None = None) -> Json:
        try:
            return fetch(self.settings.keyward_url + path, self.settings.relay_token, body)
        except HTTPError as error:
            if error.headers.get_content_type() != "application/json":
                raise
            raise Refused(json.load(error)["message"]) from error

    def slack(self, method: str, body: Json | None = None) -> Json:
        answer = fetch(f"{self.settings.slack_url}/{method}", self.settings.bot_token, body)
        if not answer["ok"]:
            raise SlackError(f"Slack refused {method}: {answer['error']}")
        return answer


class Handler(BaseHTTPRequestHandler):
    relay: Relay
    timeout = PATIENCE

    def do_POST(self) -> None:
        length, settings = self.headers.get("content-length", ""), self.relay.settings
        if not length.isdecimal() or len(length) > 9 or int(length) > LONGEST_REQUEST:
            self.respond(HTTPStatus.BAD_REQUEST)
            return
        body = self.rfile.read(int(length))
        if self.path == "/keyward" and is_from_keyward(settings.webhook_key, self.headers, body):
            self.take_event(body)
        elif self.path == "/slack" and is_from_slack(settings.signing_secret, self.headers, body):
            self.take_click(body)
        else:
            self.respond(HTTPStatus.UNAUTHORIZED)

    def take_event(self, body: bytes) -> None:
        try:
            self.relay.announce(json.loads(body))
        except OSError as error:
            log.warning("cannot post a question, so Keyward will send it again: %s", error)
            self.respond(HTTPStatus.BAD_GATEWAY)
        else:
            self.respond(HTTPStatus.ACCEPTED)

    def take_click(self, body: bytes) -> None:
        # Slack waits only three seconds for this.
        self.respond(HTTPStatus.OK)
        try:
            self.relay.handle_click(json.loads(parse_qs(body.decode())["payload"][0]))
        except OSError as error:
            log.warning("cannot show what came of a click: %s", error)

    def respond(self, status: HTTPStatus) -> None:
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()


def main() -> None:
    Handler.relay = Relay(Settings.from_environment())
    host, _, port = os.environ.get("RELAY_LISTEN", "127.0.0.1:8790").rpartition(":")
    with ThreadingHTTPServer((host, int(port)), Handler) as server:
        print(f"Listening on {host}:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
