"""How a status looks in a terminal and a notebook."""

from html.parser import HTMLParser

from raymesh._status import (
    CommitStatus,
    DecisionStatus,
    GroupStatus,
    LeaseStatus,
    MemberStatus,
    NodeStatus,
    RouteStatus,
    Status,
    WaitStatus,
)

NODE = "0123456789abcdef"


def status_with(name):
    """A status with `name` wherever a user's words can get."""
    members = (
        MemberStatus(0, NODE, 71, ("2", "3"), "alive"),
        MemberStatus(None, NODE, 72, (), "joining"),
    )
    metrics = {name: name, "loss": 0.25, "step": 1234567.0}
    run = GroupStatus(name, 3, members, CommitStatus(9, 2.0), False, metrics, WaitStatus(0, 4.25))
    return Status(
        name,
        coordinator_pid=7,
        nodes=(NodeStatus(NODE, "127.0.0.1", {"CPU": 2.0, name: 0.5}, {name: name}, "alive", 8),),
        groups=(run, GroupStatus("empty", 0, ())),
        leases=(LeaseStatus(name, name, 2, 8, {name: 1.0}, {name: name}, 5, 29.7, 2, name),),
        routes=(RouteStatus(f"{name}[0]", f"{name}[1]", "shm", {"nccl": name}, 3 << 20),),
        decisions=(DecisionStatus(1e9, name, "grow", name),),
    )


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, attrs))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_text_shows_every_part():
    lines = [" ".join(line.split()) for line in str(status_with("w")).splitlines()]
    assert lines[0] == "Mesh w (coordinator pid 7)"
    assert "01234567 127.0.0.1 alive 8 CPU=2 w=0.5 w=w" in lines
    assert "w 3 0 alive 01234567 71 2,3" in lines
    assert "w 3 - joining 01234567 72 -" in lines
    assert "empty 0 - no members - - -" in lines
    assert "w 9 2 s loss=0.25 step=1234567 w=w" in lines
    assert "w 0 4.2 s" in lines
    assert "w w 2 to 8 2 w=1 on w=w 5 30 s w" in lines
    assert "w[0] w[1] shm 3.0 MiB nccl: w" in lines
    assert lines[-1].endswith(" w grow w")


def test_an_empty_mesh_says_so():
    assert "Leases: none" in str(Status("idle", 1, (), (), (), (), ()))


def test_names_cannot_steer_a_terminal():
    text = str(status_with("größe[bold]\x1b[2J\x9b\r\n\u202e"))
    assert r"größe[bold]\x1b[2J\x9b\r\n\u202e" in text
    assert text.replace("\n", "").isprintable()
    assert text.count("\n") == str(status_with("w")).count("\n")


def test_names_stay_text_in_a_notebook():
    name = '</td><b title="x">&amp;'
    page = Page(status_with(name)._repr_html_())
    assert page.tags == Page(status_with("w")._repr_html_()).tags
    assert name in page.texts
