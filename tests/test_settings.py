import pytest

from stream_calib.broker.clients import client_config
from stream_calib.errors import UsageError
from stream_calib.settings import load_settings

LEAST = 'name = "n"\n[kafka]\nbootstrap_servers = "b:1"\n[[sources]]\ntopic = "scores"\n'


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "s.toml").write_text(text)
        return load_settings(tmp_path / "s.toml")

    return load


def test_the_defaults(load):
    settings = load(LEAST)
    assert settings.registry_location == "kafka://n.registry"
    assert settings.output_topic("dead_letters") == "n.dead-letters"
    assert (settings.join.partitions, settings.http.listen) == (12, None)


def test_the_environment_wins_and_fills_in(load, monkeypatch):
    monkeypatch.setenv("STREAM_CALIB_KAFKA__BOOTSTRAP_SERVERS", "other:2")
    monkeypatch.setenv("STREAM_CALIB_OUTPUT__CALIBRATED", "false")
    monkeypatch.setenv("SECRET", "made-up")
    settings = load(LEAST + '[kafka.client]\n"sasl.password" = "${SECRET}"')
    assert settings.kafka.bootstrap_servers == "other:2"
    assert settings.output_topic("calibrated") is None
    assert settings.kafka.client == {"sasl.password": "made-up"}
    assert "made-up" not in repr(settings)


def test_paths_start_at_the_files_folder(load, tmp_path):
    settings = load(LEAST + 'schema = "a.avsc"\n[registry]\nlocation = "priors"')
    assert settings.sources[0].schema_file == tmp_path / "a.avsc"
    assert settings.registry_location == str(tmp_path / "priors")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            LEAST + "[join]\npartitons = 3",
            "join: unknown key 'partitons'. Did you mean 'partitions'?",
        ),
        (LEAST + "[join]\nretention = 90", "join.retention: 90 is not a duration"),
        (LEAST + 'format = "xml"', "sources[0].format: Input should be 'avro', 'json'"),
        (LEAST + '[output]\nsegments = "scores"', "cannot have a second use"),
        (LEAST + '[output]\nsegments = "n.changelog"', "cannot have a second use"),
        (LEAST.replace('"scores"', '"n.shuffle"'), "cannot have a second use"),
        (LEAST + '[[sources]]\ntopic = "scores"', "twice"),
        (LEAST + "[output]\ndead_letters = false", "output.dead_letters"),
        (LEAST.replace('"b:1"', '"${UNSET_HERE}"'), "${UNSET_HERE}, but that variable is not set"),
        (LEAST.replace('name = "n"', ""), "name: is required"),
        ("name = ", "Cannot read"),
    ],
)
def test_a_fault_is_named(load, text, message):
    with pytest.raises(UsageError) as refusal:
        load(text)
    assert message in str(refusal.value)


def test_what_the_guarantees_rest_on_cannot_be_changed(load):
    kafka = load(LEAST + '[kafka.client]\n"isolation.level" = "read_uncommitted"').kafka
    with pytest.raises(UsageError, match=r"'isolation\.level' is set by stream-calib"):
        client_config(kafka)
