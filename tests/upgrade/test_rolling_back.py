from tests.support.site import TIME, Site, scores


def test_the_release_runs_on_topics_that_today_has_marked(released, kafka, tmp_path):
    site = Site(kafka.servers, tmp_path)
    site.publish()
    site.send(scores(5))
    site.run_until_idle()
    site.send(scores(10, TIME + 1))
    released.run("run", "--until-idle", "--config", site.config, cwd=tmp_path)
    assert not site.faults()
