// Streams and events. Queued work runs only when something waits for it, so a missing wait
// gives wrong data every time, not once in a while.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <deque>
#include <functional>
#include <map>

#include "activity.h"

namespace sim {

class Queue {
 public:
  void push(std::function<void()> work) {
    Lock lock(state_mutex);
    pending_.push_back(std::move(work));
  }

  // The position that the queue reaches once all that it holds now has run.
  int64_t end() const {
    Lock lock(state_mutex);
    return done_ + pending_.size();
  }

  void run_until(int64_t position) {
    Lock lock(state_mutex);
    while (done_ < position) {
      auto work = std::move(pending_.front());
      pending_.pop_front();
      ++done_;
      work();
    }
  }

  void drain() {
    Lock lock(state_mutex);
    if (!pending_.empty()) run_until(end());
  }

  // Each poll makes a little progress, so that a polling loop ends.
  bool poll(int64_t position) {
    Lock lock(state_mutex);
    if (done_ >= position) return true;
    run_until(done_ + 1);
    return false;
  }

 private:
  std::deque<std::function<void()>> pending_;
  int64_t done_ = 0;
};

struct Event {
  Queue* queue;
  int64_t position;
  std::chrono::steady_clock::time_point recorded;  // operators have run by then
};

inline auto& queues = leaked<std::map<std::pair<c10::DeviceIndex, c10::StreamId>, Queue>>();
inline thread_local c10::StreamId current_stream_ids[kMaxDevices] = {};

inline Queue& queue_of(const c10::Stream& stream) {
  Lock lock(state_mutex);
  return queues[{stream.device_index(), stream.id()}];
}

inline c10::Stream current_stream(c10::Device device) {
  device = checked_device(device.index());
  return c10::Stream(c10::Stream::UNSAFE, device, current_stream_ids[device.index()]);
}

inline Queue& current_queue(c10::Device device) { return queue_of(current_stream(device)); }

// How torch reaches the current device, streams and events.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using DeviceIndex = c10::DeviceIndex;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return device_type; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {device_type, current_index}; }
  void setDevice(Device device) const override { current_index = checked_index(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(DeviceIndex index) const override {
    start_or_refuse_fork();
    note_wait(/*is_for_a_stream=*/false);
    Lock lock(state_mutex);
    for (auto& [key, queue] : queues) {
      if (key.first == checked_index(index)) queue.drain();
    }
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, checked_device(device.index()));
  }
  Stream getNewStream(Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last_id{0};
    return Stream(Stream::UNSAFE, checked_device(device.index()), ++last_id);
  }
  Stream getStreamFromGlobalPool(Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream previous = current_stream(stream.device());
    current_stream_ids[stream.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const Stream& stream) const override {
    Queue& queue = queue_of(stream);
    return queue.poll(queue.end());
  }
  void synchronizeStream(const Stream& stream) const override {
    start_or_refuse_fork();
    note_wait();
    queue_of(stream).drain();
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    Queue& queue = queue_of(stream);
    *static_cast<Event*>(*event) = {&queue, queue.end(), std::chrono::steady_clock::now()};
  }
  void block(void* event, const Stream& stream) const override {
    if (!event) return;
    queue_of(stream).push([awaited = *static_cast<Event*>(event)] {
      awaited.queue->run_until(awaited.position);
    });
  }
  bool queryEvent(void* event) const override {
    auto awaited = static_cast<Event*>(event);
    return !awaited || awaited->queue->poll(awaited->position);
  }
  void synchronizeEvent(void* event) const override {
    note_wait(/*is_for_a_stream=*/false);
    if (auto awaited = static_cast<Event*>(event)) awaited->queue->run_until(awaited->position);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto first = static_cast<Event*>(start), second = static_cast<Event*>(end);
    return std::chrono::duration<double, std::milli>(second->recorded - first->recorded).count();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

}  // namespace sim
