"""The main flows in Chromium, against the real command, a real worker and RabbitMQ."""

import pytest
from selenium.common import StaleElementReferenceException, TimeoutException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support import expected_conditions
from selenium.webdriver.support.wait import WebDriverWait

from messenger import Batch
from support.browser import chromium, served
from support.dashboard import TOKEN
from support.jobs import Job
from support.parking import failure, park

pytestmark = pytest.mark.xdist_group("browser")


class Tab:
    def __init__(self, driver):
        self.driver = driver
        self.until = WebDriverWait(driver, 40, 0.05, [StaleElementReferenceException]).until

    def find(self, selector):
        return self.until(lambda driver: driver.find_elements("css selector", selector))[0]

    def count(self, selector):
        return len(self.driver.find_elements("css selector", selector))

    def see(self, text, within="body"):
        def shown():
            return " ".join(self.find(within).text.split())

        try:
            self.until(lambda _: text in shown())
        except TimeoutException:
            pytest.fail(f"{text!r} is not in {shown()!r}")

    def go(self, name):
        self.find(f".top nav a[href='./{name}']").click()

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def answer(self, is_sure):
        question = self.until(expected_conditions.alert_is_present())
        question.accept() if is_sure else question.dismiss()

    def complaints(self):
        logged = self.driver.get_log("browser")
        return [
            each for each in logged if each["level"] == "SEVERE" and "401" not in each["message"]
        ]


@pytest.fixture(scope="module")
def driver():
    with chromium() as driver:
        yield driver


@pytest.fixture
def tab(driver):
    driver.get("about:blank")
    driver.get_log("browser")
    return Tab(driver)


def test_the_person_on_call_finds_and_fixes_what_is_stuck(project, amqp_url, sqlite_dsn, tab):
    bus = project.configure(amqp_url, retry={"max_retries": 0}, store=sqlite_dsn)
    worker = project.start_worker().ready()
    for number in range(3):
        bus.dispatch(Job(number=number, fail_times=1, text=" <img src=x>"), id=f"job-{number}")
    with served(project, "--token", TOKEN) as url:
        tab.driver.get(url)
        tab.find("#token").send_keys(TOKEN, Keys.ENTER)
        tab.see("Consuming")
        tab.see("3", "tbody [data-label=Failed]")
        tab.find(".bars .failed[d^=M]")
        tab.go("workers")
        tab.see(f"process {worker.process.pid}")

        tab.go("")
        tab.find("[name=pause]").send_keys(Keys.ENTER)
        tab.see("Paused", "tbody")
        assert tab.driver.switch_to.active_element.text == "Resume"
        tab.go("workers")
        tab.see("async · paused")

        tab.go("failed")
        tab.find("#in-order a").click()
        tab.see("ValueError: job 1 failed <img src=x>")
        tab.find("tr[id$=job-0] a").click()
        tab.see('"fail_times": 1', "#payload")
        tab.see("in run_job", "#traceback")
        tab.find("[name=remove]").click()
        tab.answer(is_sure=True)
        tab.see("Removed 1 message.")
        tab.find("#all").click()
        tab.find("[data-bulk][name=retry]").click()
        tab.see("Retried 2 messages.")
        tab.see("Nothing is parked here")

        batch = bus.dispatch(Batch([Job(number=7), Job(number=8)], name="imports"))
        tab.go("batches")
        tab.find("[name=cancel]").click()
        tab.answer(is_sure=True)
        tab.see("Cancelling", "tbody")
        tab.go("")
        tab.see("4", "tbody [data-label=Ready]")
        assert len(project.runs()) == 3
        tab.find("[name=resume]").click()
        tab.see("Resumed async.")
        tab.go("batches")
        tab.see("Cancelled 100%", "tbody")
        assert sorted(run["number"] for run in project.wait_for_runs(5)) == [0, 1, 1, 2, 2]
        assert bus.find_batch(batch.id).skipped == 2
        assert tab.complaints() == []


def test_a_refresh_keeps_focus_selection_and_typed_text(project, sqlite_dsn, tab):
    bus = project.configure(sqlite_dsn)
    park(bus, (failure(n, error=f"Oops: {'rare' if n == 1 else 'usual'}") for n in range(3)))
    with served(project) as url:
        tab.driver.get(f"{url}failed")
        tab.see("3 parked")
        tab.press("/", "ra")
        park(bus, [failure(3)])
        tab.find("tr[id$=id-3]")
        tab.press("re")
        assert tab.driver.switch_to.active_element.get_property("value") == "rare"

        tab.find("tr[id$=id-0] input").send_keys(Keys.SPACE, Keys.ENTER)
        park(bus, map(failure, range(4, 60)))
        tab.see("60 parked")
        assert tab.driver.switch_to.active_element.get_property("value").endswith("id-0")
        tab.see("1 selected")
        tab.find("[data-bulk][name=remove]").send_keys(Keys.ENTER)
        tab.answer(is_sure=False)
        tab.find("[data-bulk][name=retry]").send_keys(Keys.ENTER)
        tab.see("Retried 1 message.")
        assert (bus.stats()["async"].ready, bus.stats()["async"].failed) == (1, 59)

        tab.press("/", "rare", Keys.ENTER)
        tab.until(lambda _: tab.count("tbody tr") == 1)
        tab.see("id-1 Oops: rare")
        assert tab.complaints() == []
        tab.go("")
        tab.see("Live")
    tab.see("Out of date")


def test_no_page_is_wider_than_a_phone_and_each_has_a_dark_look(project, sqlite_dsn, tab):
    schedule = [{"message": "job", "cron": "30 2 * * *", "timezone": "America/Argentina/Ushuaia"}]
    bus = project.configure(sqlite_dsn, store=sqlite_dsn, schedule=schedule)
    park(bus, [failure(1, {"text": "x" * 500}, type="y" * 100, error="z" * 500)])
    bus.dispatch(Batch([Job()], name="w" * 100))
    [parked] = bus.failed.show()
    emulate = tab.driver.execute_cdp_cmd
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    emulate("Emulation.setDeviceMetricsOverride", phone)
    emulate(
        "Emulation.setEmulatedMedia",
        {"features": [{"name": "prefers-color-scheme", "value": "dark"}]},
    )
    sticking_out = """return [...document.querySelectorAll("main :is(td, th, a, button, h1)")]
        .filter((each) => each.getBoundingClientRect().right > innerWidth).length"""
    try:
        with served(project) as url:
            for page in (
                "",
                "workers",
                "failed",
                f"message?ref={parked.ref}",
                "batches",
                "schedules",
            ):
                tab.driver.get(url + page)
                assert tab.driver.execute_script(sticking_out) == 0, page
                assert "14, 17, 24" in tab.find("body").value_of_css_property("background-color")
    finally:
        emulate("Emulation.clearDeviceMetricsOverride", {})
