package hallpass.bench;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.StringJoiner;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import org.HdrHistogram.Histogram;
import org.HdrHistogram.HistogramIterationValue;
import org.redisson.Redisson;
import org.redisson.api.RedissonClient;
import org.redisson.config.Config;

/** Runs the jobs that arrive on stdin with Redisson, and prints the statistics of each. */
public final class Worker {
  private Worker() {}

  /** Expects the Redis URL as the only argument. */
  public static void main(String[] args) throws IOException {
    Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
    Config config = new Config();
    config.useSingleServer().setAddress(args[0]);
    RedissonClient client = Redisson.create(config);
    System.out.println("Java " + System.getProperty("java.version"));
    var jobs = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = jobs.readLine(); line != null; line = jobs.readLine()) {
      System.out.println(formatStats(run(client, Job.parse(line))));
    }
    client.shutdown();
  }

  static Void fail(Throwable error) {
    error.printStackTrace();
    Runtime.getRuntime().halt(1);
    return null;
  }

  private static List<Task> run(RedissonClient client, Job job) {
    List<Task> tasks =
        IntStream.range(0, job.tasks())
            .mapToObj(task -> new Task(job, job.createLocks(client, task), task + 1L))
            .toList();
    // The clock starts once the threads exist.
    var start = new CompletableFuture<Long>();
    for (Task task : tasks) {
      if (job.blocking()) {
        new Thread(() -> task.run(start.join())).start();
      } else {
        start.thenAccept(task::run).exceptionally(Worker::fail);
      }
    }
    start.complete(System.nanoTime());
    tasks.forEach(task -> task.done.join());
    return tasks;
  }

  private static String formatStats(List<Task> tasks) {
    var fields = new StringJoiner(" ");
    var latency = new Histogram(2);
    for (Task task : tasks) {
      fields.add(Long.toString(task.ops));
      fields.add("held=" + TimeUnit.NANOSECONDS.toMicros(task.heldNanos));
      latency.add(task.latency);
    }
    for (HistogramIterationValue bucket : latency.recordedValues()) {
      fields.add(bucket.getValueIteratedTo() + "x" + bucket.getCountAtValueIteratedTo());
    }
    return fields.toString();
  }
}
