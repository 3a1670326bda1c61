<?php
// A Symfony application, wired as FrameworkBundle would wire it.
//   php peer.php setup   DSN OPTIONS
//   php peer.php send    DSN OPTIONS CLASS ARGUMENTS [DELAY_MS] [native]
//   php peer.php consume DSN OPTIONS COUNT [FAILURES]     prints a JSON line for each run

namespace App\Message {
    final class Ping
    {
        public function __construct(
            public int $orderId,
            public string $note = '',
            public array $extras = [],
        ) {
        }
    }

    final class Nothing
    {
    }
}

namespace {
    use Symfony\Component\EventDispatcher\EventDispatcher;
    use Symfony\Component\Messenger as M;

    foreach (['Messenger', 'Messenger/Bridge/Amqp', 'Messenger/Bridge/Redis', 'Serializer',
        'PropertyAccess', 'EventDispatcher'] as $component) {
        require_once "Symfony/Component/$component/autoload.php";
    }

    final class Only implements Psr\Container\ContainerInterface
    {
        public function __construct(private object $service)
        {
        }

        public function get(string $id): object
        {
            return $this->service;
        }

        public function has(string $id): bool
        {
            return true;
        }
    }

    [, $command, $dsn, $options] = $argv;
    $serializer = ($argv[7] ?? '') === 'native'
        ? new M\Transport\Serialization\PhpSerializer()
        : M\Transport\Serialization\Serializer::create();
    $factory = str_starts_with($dsn, 'amqp')
        ? new M\Bridge\Amqp\Transport\AmqpTransportFactory()
        : new M\Bridge\Redis\Transport\RedisTransportFactory();
    $transport = $factory->createTransport($dsn, json_decode($options, true), $serializer);

    if ($command === 'setup') {
        $transport->setup();
    } elseif ($command === 'send') {
        $stamps = [new M\Stamp\BusNameStamp('messenger.bus.default')];
        if ($delay = (int) ($argv[6] ?? 0)) {
            $stamps[] = new M\Stamp\DelayStamp($delay);
        }
        $transport->send(new M\Envelope(new $argv[4](...json_decode($argv[5], true)), $stamps));
    } else {
        $failures = (int) ($argv[5] ?? 0);
        $handler = function () use (&$failures) {
            if ($failures-- > 0) {
                throw new RuntimeException('not yet');
            }
        };
        $events = new EventDispatcher();
        $events->addListener(M\Event\WorkerMessageReceivedEvent::class, function ($event) {
            $envelope = $event->getEnvelope();
            echo json_encode([
                'class' => get_class($envelope->getMessage()),
                'fields' => $envelope->getMessage(),
                'retries' => M\Stamp\RedeliveryStamp::getRetryCountFromEnvelope($envelope),
                'time' => microtime(true),
            ]), "\n";
        });
        $strategy = new M\Retry\MultiplierRetryStrategy(3, 50);
        $events->addSubscriber(new M\EventListener\AddErrorDetailsStampListener());
        $events->addSubscriber(
            new M\EventListener\SendFailedMessageForRetryListener(new Only($transport), new Only($strategy))
        );
        $events->addSubscriber(new M\EventListener\StopWorkerOnMessageLimitListener((int) $argv[4]));
        $events->addSubscriber(new M\EventListener\StopWorkerOnTimeLimitListener(30));
        $handlers = new M\Handler\HandlersLocator(['*' => [$handler]]);
        $bus = new M\MessageBus([new M\Middleware\HandleMessageMiddleware($handlers)]);
        (new M\Worker(['async' => $transport], $bus, $events))->run(['sleep' => 10000]);
    }
}
