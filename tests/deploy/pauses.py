"""Makes a job's process stop itself in chosen rounds, so that a test can kill something at a known moment."""

import os
import signal

from feduq.deploy.coordinator.site_requests import SiteRequests


def pause_in_rounds(rounds):
    send, left = SiteRequests._send, set(rounds)

    def send_and_pause(self, requests, *more):
        sent = send(self, requests, *more)
        for number in left & {request.train.round for own in requests.values() for request in own if request.train}:
            left.remove(number)
            print(f"Pausing in round {number}", flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
        return sent

    SiteRequests._send = send_and_pause
