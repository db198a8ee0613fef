"""Which names a graph defines and reads, and the order in which its nodes can run."""

from collections.abc import Container, Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from anygpu.errors import ModelError, quoted

# A repeated field is sliced before a loop, which is several times faster than iterating over it.


def text(value: str | bytes) -> str:
    """Protobuf hands over a string that is not valid UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def node_name(node: NodeProto) -> str:
    return text(node.name) or f"{node.op_type} ({next(filter(None, node.output[:]), '')})"


def subgraphs(node: NodeProto) -> dict[str, GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute[:] if attribute.type == AttributeProto.GRAPH}


def stored_tensors(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    dense = {tensor.name: tensor for tensor in graph.initializer}
    return {**dense, **{tensor.values.name: tensor for tensor in graph.sparse_initializer}}


def defined_names(graph: GraphProto) -> set[str]:
    computed = (name for node in graph.node for name in node.output[:] if name)
    names = {*(value.name for value in graph.input), *stored_tensors(graph), *computed}
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the name of tensor {quoted(text(name))} is damaged: it is not valid UTF-8.")
    return names


def running_order(graph: GraphProto, wanted: Iterable[str], outer: Container[str]) -> list[NodeProto]:
    """The nodes that `wanted` may depend on, each after its inputs. `outer` has the enclosing graphs' names."""
    nodes = list(graph.node)
    given = {*(value.name for value in graph.input), *stored_tensors(graph)}
    producers = _producers(nodes, given)
    order: list[NodeProto] = []
    finished: dict[int, bool] = {}
    stack: list[tuple[int | None, Iterator[str]]] = [(None, iter(wanted))]
    while stack:
        reader, names = stack[-1]
        name = next(names, None)
        if name is None:
            stack.pop()
            if reader is not None:
                finished[reader] = True
                order.append(nodes[reader])
        elif (producer := producers.get(name)) is None:
            if name not in given and name not in outer:
                user = "the graph outputs" if reader is None else f"node {quoted(node_name(nodes[reader]))} reads"
                raise ModelError(f"{user} tensor {quoted(name)}, which nothing defines.")
        elif producer not in finished:
            finished[producer] = False
            stack.append((producer, names_read(nodes[producer])))
        elif not finished[producer]:
            raise ModelError(f"the graph has a cycle: tensor {quoted(name)} depends on itself.")
    return order


def _producers(nodes: list[NodeProto], given: set[str]) -> dict[str, int]:
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output[:]):
            if name in producers or name in given:
                raise ModelError(f"tensor {quoted(name)} is defined twice, once by node {quoted(node_name(node))}.")
            producers[name] = index
    return producers


def names_read(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input[:])
    for graph in subgraphs(node).values() if node.attribute else ():
        own = defined_names(graph)
        read = [*(name for inner in graph.node for name in names_read(inner)), *(out.name for out in graph.output)]
        yield from (name for name in read if name not in own)
