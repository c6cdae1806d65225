package hallpass.bench;

import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import org.HdrHistogram.Histogram;
import org.redisson.api.RLock;

/** Locks and unlocks until the job ends. Neither API times out, and any error exits the JVM. */
final class Task {
  private static final AtomicBoolean WORKING = new AtomicBoolean();

  final Histogram latency = new Histogram(2);
  final CompletableFuture<Void> done = new CompletableFuture<>();
  long ops;
  long heldNanos;

  private final Job job;
  private final List<RLock> locks;
  private final long owner;
  private long opStart;
  private long end;

  Task(Job job, List<RLock> locks, long owner) {
    this.job = job;
    this.locks = locks;
    this.owner = owner;
  }

  void run(long start) {
    opStart = System.nanoTime();
    end = start + job.nanos();
    if (job.blocking()) {
      runBlocking();
    } else {
      runAsync();
    }
  }

  private void runBlocking() {
    while (opStart - end < 0) {
      RLock lock = nextLock();
      lock.lock();
      simulateWork();
      if (job.awaitsRelease()) {
        lock.unlock();
      } else {
        detach(lock.unlockAsync());
      }
      recordOp();
    }
    done.complete(null);
  }

  private void runAsync() {
    if (opStart - end >= 0) {
      done.complete(null);
      return;
    }
    RLock lock = nextLock();
    lock.lockAsync(owner)
        .thenCompose(
            locked -> {
              simulateWork();
              CompletionStage<Void> release = lock.unlockAsync(owner);
              return job.awaitsRelease() ? release : detach(release);
            })
        .thenRun(this::recordOp)
        .thenRun(this::runAsync)
        .exceptionally(Worker::fail);
  }

  private static CompletionStage<Void> detach(CompletionStage<Void> release) {
    release.exceptionally(Worker::fail);
    return CompletableFuture.completedFuture(null);
  }

  private RLock nextLock() {
    return locks.get((int) (ops % locks.size()));
  }

  /** Busy-waits, because a sleep's duration depends on the timer resolution. */
  private void simulateWork() {
    if (job.workNanos() == 0) {
      return;
    }
    if (WORKING.getAndSet(true)) {
      throw new IllegalStateException("two tasks hold one lock");
    }
    long start = System.nanoTime();
    while (System.nanoTime() - start < job.workNanos()) {
      Thread.onSpinWait();
    }
    heldNanos += Math.max(0, Math.min(System.nanoTime() - start, end - start));
    WORKING.set(false);
  }

  private void recordOp() {
    long now = System.nanoTime();
    latency.recordValue(TimeUnit.NANOSECONDS.toMicros(now - opStart));
    if (now - end <= 0) {
      ops++;
    }
    opStart = now;
  }
}
