"""Carry bytes between a coordinator and its sites over Flower's Fleet API.

The coordinator embeds a SuperLink that serves that API alone, and a site speaks it as a SuperNode
does. Neither runs a Flower app, so no code is ever sent, and nothing can start a run from outside.
This rests on Flower's inner modules, which is why the extra pins its minor version.
"""

import contextlib
import ipaddress
import logging
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dpkfc.errors import UsageError
from dpkfc.extras import require
from dpkfc.terminal import warn

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
require("flwr", "federated")

import httpx  # noqa: E402
import uvicorn  # noqa: E402
from fastapi import FastAPI  # noqa: E402
from flwr.app import Array, ArrayRecord, Message, RecordDict  # noqa: E402
from flwr.app.message import remove_content_from_message  # noqa: E402
from flwr.common import constant, serde  # noqa: E402
from flwr.proto import fleet_pb2, heartbeat_pb2, node_pb2  # noqa: E402
from flwr.supercore import constant as core  # noqa: E402
from flwr.supercore.inflatable import inflatable_object as objects  # noqa: E402
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls  # noqa: E402
from flwr.supercore.inflatable import inflatable_utils as transfer  # noqa: E402
from flwr.supercore.primitives.asymmetric import public_key_to_bytes  # noqa: E402
from flwr.supercore.task_identity import TaskIdentity  # noqa: E402
from flwr.supernode.fleet_http_client import FleetHttpClient  # noqa: E402
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor  # noqa: E402

logging.getLogger("flwr").setLevel(logging.CRITICAL)  # it logs every request
_HEARTBEAT = constant.HEARTBEAT_MIN_INTERVAL  # a site counts as gone after missing two
_POLL = 0.05, 1.0  # the least and the most seconds between two looks for a message
_LOST = httpx.HTTPError, transfer.ObjectPullError, transfer.ObjectPushError
_NEW_KEY = 'Make one with: ssh-keygen -t ecdsa -b 384 -N "" -f NAME'


class Link:
    """The coordinator's end. It admits only the sites whose public `keys` it has, by name."""

    def __init__(self, keys: Mapping[str, Path], timeout: float) -> None:
        from flwr.superlink import main
        from flwr.superlink.routers.fleet.router import router

        whole = main.create_app()
        self._app = FastAPI(openapi_url=None, middleware=whole.user_middleware)
        self._app.state = whole.state
        self._app.state.enable_supernode_auth = True
        self._app.include_router(router)
        self._state, self._timeout = whole.state.linkstate_factory.state(), timeout
        self._nodes = {name: self._admitted(path) for name, path in keys.items()}
        self._absent: set[str] = set()
        self._run = self._state.create_run(
            *("", "", "", {}, core.NOOP_FEDERATION_ID, None),
            *(constant.NOOP_FLWR_AID, core.TaskType.SERVER_APP),
        )
        self._task = self._state.get_run_info(run_ids=[self._run])[0].primary_task_id
        self._state.claim_task(self._task)
        self._state.activate_task(self._task)
        TaskIdentity.run_id, TaskIdentity.task_id = self._run, self._task
        TaskIdentity.node_id = constant.SUPERLINK_NODE_ID

    @contextlib.contextmanager
    def serving(self, address: str, certificate: Path | None, key: Path | None) -> Iterator[None]:
        """Listen at `address` inside this block. Without a certificate, it must be loopback."""
        host, port = _place(address, bool(certificate), "task.certificate and task.key")
        tls: Any = {"ssl_certfile": certificate, "ssl_keyfile": key}
        config = uvicorn.Config(self._app, log_level="critical", timeout_graceful_shutdown=2, **tls)
        try:
            config.load()
            family = socket.getaddrinfo(host, port)[0][0]
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise UsageError(
                f"cannot listen at {address}: {error}. Check task.address, task.certificate and "
                "task.key."
            ) from None
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with _beating(lambda: self._state.acknowledge_task_heartbeat(self._task)):
                yield
        finally:
            server.should_exit = True
            thread.join()

    def exchange(
        self, request: bytes, names: Sequence[str], patient: bool = False
    ) -> dict[str, bytes]:
        """Send a request to some sites, and wait for their answers until the timeout.

        A site that comes back gets it again. One that has missed the last request and is still
        gone is not waited for. With `patient`, all are waited for without end.
        """
        deadline, replies = time.monotonic() + self._timeout, dict[str, bytes]()
        sent: dict[str, tuple[str, str]] = {}  # by site: when it came online, and the message's id
        while True:
            online = self._online()
            for name in (x for x in names if x not in replies):
                if name in sent and (reply := self._reply(sent[name][1])) is not None:
                    replies[name] = reply
                elif name in online and sent.get(name, ("", ""))[0] != online[name]:
                    sent[name] = online[name], self._send(name, request)
            awaited = {x for x in names if x not in replies}
            is_hopeless = replies and awaited <= self._absent - online.keys()
            if not awaited or (not patient and (is_hopeless or time.monotonic() > deadline)):
                break
            time.sleep(_POLL[0])
        self._state.delete_messages({message for _, message in sent.values()})
        self._state.object_store.delete_objects_in_run(self._run)
        self._absent = (self._absent - replies.keys()) | awaited
        return replies

    def _admitted(self, path: Path) -> int:
        key = public_key_to_bytes(_key(path, serialization.load_ssh_public_key))
        try:
            owner = constant.NOOP_FLWR_AID, constant.NOOP_ACCOUNT_NAME
            return int(self._state.create_node(*owner, key, _HEARTBEAT))
        except ValueError:
            raise UsageError(f"{path} is another site's key too. Give each its own.") from None

    def _online(self) -> dict[str, str]:
        nodes = self._state.get_node_info(statuses=[core.NodeStatus.ONLINE])
        since = {node.node_id: node.last_activated_at for node in nodes}
        return {name: since[node] for name, node in self._nodes.items() if node in since}

    def _send(self, name: str, request: bytes) -> str:
        message = _identified(Message(_content(request), self._nodes[name], "train", ttl=1e9))
        state, tree = self._state, objects.get_object_tree(message)
        session = state.start_session(self._run)
        _, needed = state.store_message_and_object_tree(
            remove_content_from_message(message), tree, session
        )
        for key, part in objects.get_all_nested_objects(message).items():
            if key in needed:
                state.store_object(self._run, session, key, part.deflate())
        return str(message.metadata.message_id)

    def _reply(self, message: str) -> bytes | None:
        """Flower keeps the first reply to a message and drops any other."""
        if not (found := self._state.message_ins_id_to_message_res_id.get(message)):
            return None
        store = self._state.object_store
        try:
            tree = store.get_object_tree(found)
            parts = {x.object_id: store.get(x.object_id) for x in objects.iterate_object_tree(tree)}
            if not all(parts.values()):  # it is still on its way
                return None
            return _bytes_of(transfer.inflate_object_from_contents(found, parts))
        except Exception:  # whatever a site sends must not end the run
            return b"?"


def serve(
    address: str, key: Path, authority: Path | None, answer: Callable[[bytes], tuple[bytes, bool]]
) -> None:
    """Answer a coordinator until `answer` says that it is done, and outlast any of its restarts."""
    _place(address, bool(authority), "task.authority")
    secret = _key(key, lambda content: serialization.load_ssh_private_key(content, None))
    try:
        trusted = authority and ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise UsageError(f"task.authority={authority} cannot be used: {error}") from None
    client = FleetHttpClient(
        f"http{'s' * bool(trusted)}://{address}",
        interceptors=[NodeAuthHttpInterceptor(secret, secret.public_key())],
        verify=trusted or True,
    )
    joining = fleet_pb2.ActivateNodeRequest(
        public_key=public_key_to_bytes(secret.public_key()), heartbeat_interval=_HEARTBEAT
    )
    said, refused_since = "", None
    with client:
        while True:
            node = None
            try:
                node = node_pb2.Node(node_id=client.ActivateNode(joining).node_id)
                print(f"connected to {address}", flush=True)
                said, refused_since = "", None
                return _answer_all(client, node, answer)
            except _LOST as error:
                is_refused = isinstance(error, httpx.HTTPStatusError) and node is None
                refused_since = (refused_since or time.monotonic()) if is_refused else None
                _require_hope(error, refused_since, address)
                if said != (said := f"waiting for {address}{' to admit this key' * is_refused}"):
                    warn(said)
            finally:
                with contextlib.suppress(httpx.HTTPError):
                    if node is not None:
                        client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node.node_id))
            time.sleep(_POLL[1])


def _require_hope(error: Exception, refused_since: float | None, address: str) -> None:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        raise UsageError(
            f"the certificate of {address} is not one that task.authority vouches for: {error}"
        ) from None
    if refused_since and time.monotonic() - refused_since > 3 * _HEARTBEAT:
        raise UsageError(
            f"{address} refuses this site's key. Either it lacks the public half, another process "
            "is using the key, or the two clocks differ."
        ) from None


def _answer_all(client: Any, node: Any, answer: Callable[[bytes], tuple[bytes, bool]]) -> None:
    def beat() -> None:
        with contextlib.suppress(httpx.HTTPError):
            request = heartbeat_pb2.SendNodeHeartbeatRequest(
                node=node, heartbeat_interval=_HEARTBEAT
            )
            client.SendNodeHeartbeat(request)

    pause, is_done = _POLL[0], False
    with _beating(beat):
        while not is_done:
            pulled = client.PullMessages(fleet_pb2.PullMessagesRequest(node=node))
            if not pulled.messages_list:
                time.sleep(pause := min(1.2 * pause, _POLL[1]))
                continue
            head, pause = serde.message_from_proto(pulled.messages_list[0]), _POLL[0]
            run = TaskIdentity.run_id = head.metadata.run_id
            TaskIdentity.node_id, TaskIdentity.task_id = node.node_id, 1
            whole: Message = transfer.pull_and_inflate_object_from_tree(
                pulled.message_object_trees[0],
                calls.make_pull_object_fn_protobuf(client.PullObject, node, run),
                lambda _: None,
            )
            content, is_done = answer(_bytes_of(whole))
            try:
                _push(client, node, run, Message(_content(content), reply_to=head))
            except _LOST:
                if not is_done:  # else the coordinator may have left for good, and all is saved
                    raise


def _push(client: Any, node: Any, run: int, reply: Message) -> None:
    reply = _identified(reply)
    pushed = client.PushMessages(
        fleet_pb2.PushMessagesRequest(
            node=node,
            messages_list=[serde.message_to_proto(remove_content_from_message(reply))],
            message_object_trees=[objects.get_object_tree(reply)],
        )
    )
    transfer.push_objects(
        objects.get_all_nested_objects(reply),
        calls.make_push_object_fn_protobuf(client.PushObject, node, run, pushed.session_id),
        object_ids_to_push={*pushed.objects_to_push},
    )


@contextlib.contextmanager
def _beating(beat: Callable[[], object]) -> Iterator[None]:
    def keep_on() -> None:
        while not stopped.wait(_HEARTBEAT / 2):
            beat()

    stopped = threading.Event()
    threading.Thread(target=keep_on, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _content(content: bytes) -> RecordDict:
    return RecordDict(
        {"letter": ArrayRecord({"": Array("uint8", (len(content),), "bytes", content)})}
    )


def _bytes_of(message: Any) -> bytes:
    return bytes(message.content["letter"][""].data)


def _identified(message: Message) -> Message:
    vars(message.metadata)["_message_id"] = message.object_id  # as Flower's own grids do
    return message


def _key(path: Path, load: Callable[[bytes], Any]) -> Any:
    try:
        key = load(path.read_bytes())
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise UsageError(f"{path} is no key that can be read ({error}). {_NEW_KEY}") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey | ec.EllipticCurvePublicKey):
        raise UsageError(f"{path} is no ECDSA key. {_NEW_KEY}")
    return key


def _place(address: str, has_tls: bool, remedy: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise UsageError(f"task.address={address} must be HOST:PORT, such as 127.0.0.1:9092")
    is_local = (host := host.strip("[]")) == "localhost"
    with contextlib.suppress(ValueError):
        is_local = ipaddress.ip_address(host).is_loopback
    if not (has_tls or is_local):
        raise UsageError(f"beyond this machine, {address} needs TLS. Give {remedy}.")
    return host, int(port)
