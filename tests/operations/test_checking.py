from tests.support.site import scores


def test_check_shows_events_as_read_names_a_bad_field_and_changes_nothing(site, run):
    site.publish()
    site.send(scores(2))
    shown = run("check").out
    assert "customer_id='c" in shown
    assert "4 of its 4 scores calibrate" in shown
    site.configure(sources=[{"topic": site.source, "format": "json", "fields": {"score": "p[1]"}}])
    assert "p[1]" in run("check", status=1).out
    site.configure(sources=[{"topic": f"{site.source}-typo"}])
    assert "-typo does not exist" in run("check", status=1).out
    assert not site.cluster.partitions(f"{site.source}-typo") + site.cluster.partitions(
        site.layout.shuffle
    )
