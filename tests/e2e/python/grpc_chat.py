"""Both ends of a bidirectional gRPC call: `server` (configured by the environment) or `client TARGET`."""

import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc


def talk(requests, context):
    if dict(context.invocation_metadata()).get("authorization") != f"Bearer {os.environ['EXPECTED_KEY']}":
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong key")
    for request in requests:
        yield request.upper()
    context.set_trailing_metadata([("farewell", "bye")])


def serve():
    handler = grpc.method_handlers_generic_handler("Chat", {"Talk": grpc.stream_stream_rpc_method_handler(talk)})
    server = grpc.server(ThreadPoolExecutor(2), handlers=[handler])
    identity = (os.environ["TLS_KEY"].encode(), os.environ["TLS_CERT"].encode())
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([identity]))
    server.start()
    print(port, flush=True)
    server.wait_for_termination(timeout=120)


def call(target):
    outbox = queue.Queue()
    with grpc.secure_channel(target, grpc.ssl_channel_credentials()) as channel:
        replies = channel.stream_stream("/Chat/Talk")(iter(outbox.get, None), timeout=20)
        # Each message waits for the last one's reply, which works only in full duplex.
        for word in (b"one", b"two", b"three"):
            outbox.put(word)
            print(next(replies).decode())
        outbox.put(None)
        assert not list(replies)
        print(replies.code().name, dict(replies.trailing_metadata())["farewell"])


if sys.argv[1] == "server":
    serve()
else:
    call(sys.argv[2])
