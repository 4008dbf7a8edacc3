"""Over SASL and TLS, with access control. Each refusal must come without a test's timeout."""

import json
import logging
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from stream_calib.analysis.refit.judgement import Judgement
from stream_calib.errors import StreamCalibError
from stream_calib.topics.layout import Acl
from stream_calib.topics.verdicts import write_verdicts
from tests.support.console import running_console, walk
from tests.support.kafka import PASSWORDS, Broker, unsigned_token
from tests.support.mailing import GROUP_PAGE, run_mailing
from tests.support.site import REGISTRY, TIME, Site, scores, wait_until
from tests.support.tls import tls_proxy

RESOURCES = {"topic": "TOPIC", "group": "GROUP", "transactional-id": "TRANSACTIONAL_ID"}


def token(config):
    return unsigned_token()


@pytest.fixture(scope="module")
def broker():
    with Broker(secure=True) as broker:
        yield broker


@pytest.fixture
def site(broker, tmp_path):
    with closing(Site(broker.servers, tmp_path)) as site:
        site.publish()
        site.send(scores(20))
        yield site


def secure(site, broker, **client):
    client = broker.client_config() | client
    site.configure(kafka={"bootstrap_servers": broker.secure_servers, "client": client})


def plain(site, broker):
    site.configure(
        kafka={"bootstrap_servers": broker.servers, "client": {"security.protocol": "PLAINTEXT"}}
    )


def grant_the_plan(site, run, *but):
    grant(site, json.loads(run("topics", "plan", "--json").out)["rights"], *but)


def grant(site, rights, *but):
    bindings = [
        AclBinding(
            ResourceType[RESOURCES[right["resource"]]],
            right["name"],
            ResourcePatternType[right["pattern"].upper()],
            "User:worker",
            "*",
            AclOperation[operation.replace("Configs", "_Configs").upper()],
            AclPermissionType.ALLOW,
        )
        for right in rights
        for operation in right["operations"]
        if (right["resource"], right["name"].removeprefix(site.name), operation) not in but
    ]
    admin = site.cluster.admin
    for answer in admin.create_acls(list(set(bindings))).values():
        answer.result()
    anything = (ResourcePatternType.ANY, None, None, AclOperation.ANY, AclPermissionType.ANY)
    stored = AclBindingFilter(ResourceType.ANY, None, *anything)
    wait_until(lambda: set(bindings) <= set(admin.describe_acls(stored).result()))


def test_the_job_runs_with_the_rights_of_the_plan_and_logs_no_secret(site, broker, run, caplog):
    secure(site, broker)
    grant_the_plan(site, run)
    site.listen()
    with caplog.at_level(logging.DEBUG), site.running():
        site.wait_until_drained()
        pages = site.get("/")[1] + site.get("/metrics")[1]
    site.run_until_idle()
    assert PASSWORDS["worker"] not in caplog.text + pages + run("check").out + repr(site.settings)
    plain(site, broker)
    assert not site.faults()


def test_the_rights_of_the_plan_cover_a_new_source_and_the_commands(site, broker, run):
    secure(site, broker)
    site.configure(suppressions=[{"topic": f"{site.name}.absent", "format": "json"}])
    site.configure(outcomes=[{"topic": f"{site.name}.bought"}])
    grant_the_plan(site, run)
    site.publish({"calibrations": REGISTRY["calibrations"], "segments": REGISTRY["segments"][:1]})
    assert not site.run_until_idle().stats.topic_faults
    assert len(run("tail", "calibrated", "--no-follow").out.splitlines()) == 40
    run("dead-letters", "list")
    assert "Warning" not in run("refit", "--until", TIME + 7_200_000).err
    assert "Judged" in run("truth").out
    run("state", "resize", "--partitions", 3)
    run("state", "save", "snapshot")
    site.configure(name=f"{site.name}-loaded")
    grant_the_plan(site, run)
    run("state", "load", "snapshot")


def test_the_console_needs_only_its_documented_rights_and_works_behind_tls(
    broker, page, tmp_path, monkeypatch
):
    site, secret = Site(broker.servers, tmp_path), "made-up-console-token"
    monkeypatch.setattr("stream_calib.console.model_pages.REFRESH_SECONDS", 3600)
    run_mailing(site)
    layout = site.layout
    write_verdicts(site.cluster, layout, Judgement(TIME, unknown="Made-up."))
    own = [spec.name for spec in layout.registry + layout.verdict_topics + layout.internal]
    for_lift = [*map(site.settings.output_topic, ("membership", "control")), *layout.outcomes]
    topics = {topic: ["Describe"] for topic in layout.all_topics}
    topics |= {topic: ["Read"] for topic in (*own, layout.dead_letters, *layout.opt_outs)}
    topics |= {topic: ["Read", "DescribeConfigs"] for topic in for_lift}
    rights = [("topic", name, "literal", each) for name, each in topics.items()]
    rights.append(("group", f"{site.name}.", "prefixed", ["Describe"]))
    grant(site, [Acl(*each)._asdict() for each in rights])
    secure(site, broker)
    site.configure(console={"token": secret})

    host = "console.localhost"  # A browser takes it for loopback, and asks nobody.
    with (
        running_console(site.settings, hosts=[host]) as console,
        tls_proxy(console.url, tmp_path) as port,
        page.context.browser.new_page(ignore_https_errors=True) as tab,
    ):
        console.ask = partial(console.ask, Authorization=f"Bearer {secret}")
        console.wait_for("Offers given", "/groups")
        wait_until(lambda: console.ask("/api/segments").status == 200)
        proxied = SimpleNamespace(url=f"https://{host}:{port}", ask=console.ask)
        tab.goto(f"{proxied.url}/groups")
        tab.get_by_label("Token").fill(secret)
        tab.get_by_role("button", name="Sign in").click()
        tab.wait_for_url(f"{proxied.url}/groups")
        tab.get_by_role("heading", name="Groups").wait_for()
        assert [each["secure"] for each in tab.context.cookies()] == [True]
        paths = "/", "/registry/1", "/customers/c4", "/segments/sample", GROUP_PAGE
        found = walk(tab, proxied, "secure", paths, follows=False)
        assert console.json("/api/truth")["judged_at"] == TIME
    assert {each.status for each in found.values()} == {200}
    shown = " ".join(each.text for each in found.values())
    assert [each for each in ("denied", "cannot be renewed", secret) if each in shown] == []
    assert "The campaign raised conversions" in found["/segments/sample"].text
    assert "counted from all customers" in found["/segments/sample"].text


def test_check_does_not_pass_without_a_right_that_no_sample_needs(site, broker, run):
    site.run_until_idle()
    secure(site, broker)
    lacking = [("topic", ".opt-outs", "DescribeConfigs"), ("topic", ".changelog", "Write")]
    grant_the_plan(site, run, *lacking)
    shown = run("check", status=1).out
    assert f"lacks Write on topic {site.layout.changelog}" in shown
    assert f"FAIL  What topic {site.opt_out_topic} keeps is not known" in shown


def test_check_tries_the_group_of_a_new_installation(site, broker, run):
    secure(site, broker)
    grant_the_plan(site, run, ("group", ".", "Read"))
    assert f"denied the right to read as group {site.name}.check" in run("check", status=1).out


def test_a_worker_runs_without_the_rights_that_only_its_audit_needs(site, broker, run):
    secure(site, broker)
    site.configure(outcomes=[{"topic": f"{site.name}.bought"}])
    others = (("topic", ".bought", e) for e in ("Describe", "DescribeConfigs", "Create", "Read"))
    grant_the_plan(site, run, ("topic", ".opt-outs", "DescribeConfigs"), *others)
    faults = site.run_until_idle().stats.topic_faults
    assert ["keeps is not known" in each.text for each in faults] == [True, True]


def test_a_state_command_does_not_take_a_group_that_it_cannot_see_for_empty(site, broker, run):
    with site.running():
        site.wait_until_drained()
        secure(site, broker)
        grant_the_plan(site, run, ("group", ".", "Read"))
        assert "denied the right" in run("state", "reemit", "segments", status=1).err


def test_a_token_provider(site, broker):
    secure(site, broker, **{"sasl.mechanism": "OAUTHBEARER"})
    site.configure(kafka={"token_provider": "tests.worker.test_security:token"})
    site.run_until_idle()
    assert not site.faults()


@pytest.mark.parametrize(
    ("client", "cause"),
    [
        ({"sasl.password": "made-up-wrong-password"}, "refused the credentials"),
        ({"ssl.ca.location": "probe"}, "TLS handshake"),
    ],
)
def test_wrong_credentials(site, broker, client, cause):
    secure(site, broker, **client)
    with pytest.raises(StreamCalibError, match=cause) as refusal, site.running() as worker:
        worker.outcome.result(30)
    assert "made-up-wrong-password" not in str(refusal.value)


@pytest.mark.parametrize(
    "right",
    [
        ("topic", ".scores", "Read"),
        ("topic", ".calibrated", "Write"),
        ("topic", ".changelog", "Write"),
        ("topic", ".shuffle", "Delete"),
        ("topic", ".ladders", "Read"),
        ("topic", ".segments", "Create"),
        ("group", ".", "Read"),
        ("transactional-id", ".", "Write"),
    ],
    ids=" ".join,
)
def test_a_missing_right(site, broker, run, right):
    secure(site, broker)
    grant_the_plan(site, run, right)
    with pytest.raises(StreamCalibError, match="denied the right"), site.running() as worker:
        worker.outcome.result(30)
