"""An authorization server on Authlib, at https://id.api.test. Its user agrees to every sign-in by browser.

It prints its port. With the argument `mcp`, the port of an MCP server that takes its tokens follows on that line.
Each line of input is a JSON object that updates `settings`, and is answered with the requests so far.
"""

import itertools
import json
import logging
import os
import socket
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from authlib.integrations.flask_oauth2 import AuthorizationServer
from authlib.oauth2 import rfc6749, rfc7591, rfc7636, rfc8628
from flask import Flask, abort, request
from werkzeug.serving import make_server

ISSUER = "https://id.api.test"
METHODS = ["client_secret_basic", "client_secret_post", "none"]
GRANTS = ["authorization_code", "client_credentials", "refresh_token", rfc8628.DEVICE_CODE_GRANT_TYPE]
# Every token and every new client's secret starts with it, so that the tests notice a leak.
CANARY = os.environ["CANARY"]

settings = {
    "life": 3600,  # Of an access token, in seconds. With 0 none is stated.
    "hold": False,  # The token endpoint does its work, but withholds its answer.
    "outage": None,  # The status and body that the token endpoint gives instead.
    "refreshable": True,
    "revoked": [],  # Grants, by the number of their first token.
    "agrees": True,
    "device": None,  # The user's answer to a device's code.
    "slow_downs": 0,
    "discovery": "oauth-authorization-server",
    "metadata": {},  # Overrides. A null removes its key.
}
changed = threading.Condition()
requests = []
numbers = itertools.count(1)
codes, devices, access_tokens = {}, {}, {}


@dataclass
class Client(rfc6749.ClientMixin):
    id: str
    secret: str | None
    method: str
    grants: list = field(default_factory=lambda: GRANTS)
    redirect_uris: list = field(default_factory=list)

    def get_client_id(self):
        return self.id

    def get_default_redirect_uri(self):
        return None

    def get_allowed_scope(self, scope):
        return scope or ""

    def check_redirect_uri(self, redirect_uri):
        return redirect_uri in self.redirect_uris

    def check_client_secret(self, client_secret):
        return client_secret == self.secret

    def check_endpoint_auth_method(self, method, endpoint):
        return method == self.method

    def check_response_type(self, response_type):
        return response_type == "code"

    def check_grant_type(self, grant_type):
        return grant_type in self.grants and (grant_type != "refresh_token" or settings["refreshable"])


@dataclass
class Token(rfc6749.TokenMixin):
    client: str
    grant: int
    scope: str | None = None
    resource: str | None = None
    is_spent: bool = False

    def check_client(self, client):
        return client.id == self.client

    def get_scope(self):
        return self.scope


@dataclass
class Code(rfc6749.AuthorizationCodeMixin):
    client: str
    redirect_uri: str
    scope: str
    code_challenge: str
    code_challenge_method: str

    def get_redirect_uri(self):
        return self.redirect_uri

    def get_scope(self):
        return self.scope


clients = {
    "basic:1": Client("basic:1", os.environ["CLIENT_SECRET"], "client_secret_basic"),
    "post:1": Client("post:1", os.environ["CLIENT_SECRET"], "client_secret_post"),
    "two words": Client("two words", f"{CANARY} two+words", "client_secret_basic"),
}
refresh_tokens = {f"{CANARY}-refresh-0": Token("basic:1", grant=0)}


def generate_token(grant_type, client, user, scope, expires_in, include_refresh_token, request):
    number = next(numbers)
    previous = request.refresh_token if grant_type == "refresh_token" else None
    record = Token(client.id, previous.grant if previous else number, scope, request.form.get("resource"))
    token = {"token_type": "Bearer", "access_token": f"{CANARY}-access-{number}"}
    access_tokens[token["access_token"]] = record
    if settings["life"]:
        token["expires_in"] = settings["life"]
    if include_refresh_token:
        token["refresh_token"] = f"{CANARY}-refresh-{number}"
        refresh_tokens[token["refresh_token"]] = record
    return token


class ClientCredentialsGrant(rfc6749.ClientCredentialsGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = METHODS[:2]


class RefreshTokenGrant(rfc6749.RefreshTokenGrant):
    """Each token works once, and a second use revokes its whole grant."""

    TOKEN_ENDPOINT_AUTH_METHODS = METHODS
    INCLUDE_NEW_REFRESH_TOKEN = True

    def authenticate_refresh_token(self, refresh_token):
        token = refresh_tokens.get(refresh_token)
        if token and token.is_spent:
            settings["revoked"].append(token.grant)
        return token if token and token.grant not in settings["revoked"] else None

    def authenticate_user(self, refresh_token):
        return "ann"

    def revoke_old_credential(self, refresh_token):
        refresh_token.is_spent = True


class CodeGrant(rfc6749.AuthorizationCodeGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = METHODS

    def save_authorization_code(self, code, request):
        sent = request.payload.data
        challenge = sent["code_challenge"], sent["code_challenge_method"]
        codes[code] = Code(request.client.id, sent["redirect_uri"], request.payload.scope, *challenge)

    def query_authorization_code(self, code, client):
        found = codes.pop(code, None)
        return found if found and found.client == client.id else None

    def delete_authorization_code(self, authorization_code):
        pass

    def authenticate_user(self, authorization_code):
        return "ann"


class Challenge(rfc7636.CodeChallenge):
    SUPPORTED_CODE_CHALLENGE_METHOD = ("S256",)

    def is_code_challenge_required(self, request):
        return True


class DeviceEndpoint(rfc8628.DeviceAuthorizationEndpoint):
    INTERVAL = 1

    def generate_user_code(self):
        return "WDJB-MJHT"

    def get_verification_uri(self):
        return f"{ISSUER}/activate"

    def save_device_credential(self, client_id, scope, data):
        devices[data["device_code"]] = rfc8628.DeviceCredentialDict(client_id=client_id, scope=scope, **data)


class DeviceGrant(rfc8628.DeviceCodeGrant):
    def query_device_credential(self, device_code):
        return devices.get(device_code)

    def query_user_grant(self, user_code):
        return None if settings["device"] is None else ("ann", settings["device"])

    def should_slow_down(self, credential):
        settings["slow_downs"] -= 1
        return settings["slow_downs"] >= 0


class Registration(rfc7591.ClientRegistrationEndpoint):
    def authenticate_token(self, request):
        return True

    def get_server_metadata(self):
        return metadata()

    def generate_client_secret(self, request, client_metadata):
        return f"{CANARY}-client" if self.needs_client_secret(client_metadata) else None

    def save_client(self, client_info, client_metadata, request):
        client = clients[client_info["client_id"]] = Client(
            client_info["client_id"],
            client_info.get("client_secret"),
            client_metadata["token_endpoint_auth_method"],
            client_metadata.get("grant_types", ["authorization_code"]),
            client_metadata.get("redirect_uris", []),
        )
        return client


app = Flask(__name__)
server = AuthorizationServer(app, query_client=clients.get, save_token=lambda token, request: None)
server.register_token_generator("default", generate_token)
server.register_grant(CodeGrant, [Challenge()])
for grant in ClientCredentialsGrant, RefreshTokenGrant, DeviceGrant:
    server.register_grant(grant)
for endpoint in DeviceEndpoint, Registration:
    server.register_endpoint(endpoint)


def metadata():
    document = {
        "issuer": ISSUER,
        "authorization_endpoint": f"{ISSUER}/authorize",
        "token_endpoint": f"{ISSUER}/token",
        "registration_endpoint": f"{ISSUER}/register",
        "device_authorization_endpoint": f"{ISSUER}/device",
        "response_types_supported": ["code"],
        "grant_types_supported": GRANTS,
        "token_endpoint_auth_methods_supported": METHODS,
        "code_challenge_methods_supported": ["S256"],
    }
    return {key: value for key, value in (document | settings["metadata"]).items() if value is not None}


@app.get("/.well-known/<name>")
def discover(name):
    return metadata() if name == settings["discovery"] else abort(404)


@app.get("/authorize")
def authorize():
    for name in "basic:1", "post:1":
        clients[name].redirect_uris = [settings.get("redirect_uri")]
    grant = server.get_consent_grant(end_user="ann")
    return server.create_authorization_response(grant=grant, grant_user="ann" if settings["agrees"] else None)


@app.post("/register")
def register():
    return server.create_endpoint_response(Registration.ENDPOINT_NAME)


@app.post("/device")
def device():
    return server.create_endpoint_response(DeviceEndpoint.ENDPOINT_NAME)


@app.post("/token")
def token():
    with changed:
        if settings["outage"]:
            status, body = settings["outage"]
            return body, status
        return server.create_token_response()


@app.after_request
def note(response):
    answer = response.get_json(silent=True) or {}
    sent = request.get_json(silent=True) or request.values.to_dict()
    with changed:
        requests.append({"path": request.path, "sent": sent, "error": answer.get("error"), "at": time.monotonic()})
        if request.path == "/token":
            changed.wait_for(lambda: not settings["hold"], timeout=30)
    return response


def serve_mcp():
    import uvicorn
    from mcp.server import MCPServer
    from mcp.server.auth.middleware.auth_context import get_access_token
    from mcp.server.auth.provider import AccessToken
    from mcp.server.auth.settings import AuthSettings

    class Verifier:
        async def verify_token(self, token):
            if found := access_tokens.get(token):
                scopes = (found.scope or "").split()
                return AccessToken(token=token, client_id=found.client, scopes=scopes, resource=found.resource)

    auth = AuthSettings(
        issuer_url=ISSUER,
        resource_server_url="https://api.test/mcp",
        required_scopes=["wiki:read"],
        validate_token_resource=True,
    )
    wiki = MCPServer("wiki", log_level="WARNING", auth=auth, token_verifier=Verifier())

    @wiki.tool()
    def search(text: str) -> str:
        return f"{text}, found with {get_access_token().token}"

    listener = socket.create_server(("127.0.0.1", 0))
    config = uvicorn.Config(wiki.streamable_http_app(host="api.test"), ssl_certfile="tls.pem", log_level="warning")
    threading.Thread(target=uvicorn.Server(config).run, args=[[listener]], daemon=True).start()
    return listener.getsockname()[1]


logging.getLogger("werkzeug").setLevel(logging.WARNING)
Path("tls.pem").write_text(f"{os.environ['TLS_CERT']}\n{os.environ['TLS_KEY']}")
listening = make_server("127.0.0.1", 0, app, threaded=True, ssl_context=("tls.pem", "tls.pem"))
threading.Thread(target=listening.serve_forever, daemon=True).start()
print(listening.port, *([serve_mcp()] if "mcp" in sys.argv[1:] else []), flush=True)
for line in sys.stdin:
    with changed:
        settings.update(json.loads(line))
        changed.notify_all()
        print(json.dumps(requests), flush=True)
