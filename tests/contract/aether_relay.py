"""Stands where an Aether gateway would, between the real client and the real server.

It routes proxy calls and knows one kind of grant: `grant-for-<user>`. It has none of a gateway's
access control, TLS or quotas. An `x-shed` header, such as `request 0` or `reply 1`, makes it drop
that chunk. Prints its port, and runs until its standard input closes.
"""

import asyncio
import sys
import uuid

import grpc
from scitrera_aether_client.proto import aether_pb2 as pb
from scitrera_aether_client.proto import aether_pb2_grpc


def failure(request_id, kind):
    error = pb.ProxyError(kind=kind, message="refused by the relay")
    response = pb.ProxyHttpResponse(request_id=request_id, error=error)
    return pb.DownstreamMessage(proxy_http_response=response)


class Relay(aether_pb2_grpc.AetherGatewayServicer):
    def __init__(self):
        self.services = {}
        self.calls = {}
        self.shed = {}

    async def Connect(self, incoming, context):
        async def read():
            try:
                async for message in incoming:
                    self.route(message, outbox)
            finally:
                outbox.put_nowait(None)

        outbox = asyncio.Queue()
        reader = asyncio.create_task(read())
        try:
            while (message := await outbox.get()) is not None:
                yield message
        finally:
            reader.cancel()
            self.services = {
                topic: box for topic, box in self.services.items() if box is not outbox
            }
            for request_id, (caller, service) in self.calls.items():
                if service is outbox:
                    caller.put_nowait(failure(request_id, pb.ProxyError.SIDECAR_UNAVAILABLE))

    def route(self, message, sender):
        if message.HasField("init"):
            service = message.init.service
            self.services[f"sv::{service.implementation}::{service.specifier}"] = sender
            ack = pb.ConnectionAck(session_id=uuid.uuid4().hex)
            sender.put_nowait(pb.DownstreamMessage(connection_ack=ack))
        elif message.HasField("proxy_http_request"):
            self.forward(message.proxy_http_request, sender)
        elif message.HasField("proxy_http_response"):
            caller, _ = self.calls[message.proxy_http_response.request_id]
            caller.put_nowait(pb.DownstreamMessage(proxy_http_response=message.proxy_http_response))
        elif message.HasField("proxy_http_body_chunk"):
            chunk = message.proxy_http_body_chunk
            name = f"{'request' if chunk.is_request else 'reply'} {chunk.seq}"
            if (ends := self.calls.get(chunk.request_id)) and self.shed[chunk.request_id] != name:
                ends[chunk.is_request].put_nowait(pb.DownstreamMessage(proxy_http_body_chunk=chunk))

    def forward(self, request, caller):
        prefix, authority = f"{request.target_topic}::", request.authorization
        found = [box for topic, box in self.services.items() if f"{topic}::".startswith(prefix)]
        if not found:
            caller.put_nowait(failure(request.request_id, pb.ProxyError.SIDECAR_UNAVAILABLE))
            return
        if authority.authority_mode == "on_behalf_of":
            if authority.grant_id != f"grant-for-{authority.subject.principal_id}":
                caller.put_nowait(failure(request.request_id, pb.ProxyError.ACL_DENIED))
                return
            authority.resolved.max_access_level = 40
            authority.resolved.workspace_scope.append("*")
        self.calls[request.request_id] = caller, found[0]
        self.shed[request.request_id] = request.headers.get("x-shed")
        found[0].put_nowait(pb.DownstreamMessage(proxy_http_request=request))


async def main():
    server = grpc.aio.server()
    aether_pb2_grpc.add_AetherGatewayServicer_to_server(Relay(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(0)


if __name__ == "__main__":
    asyncio.run(main())
